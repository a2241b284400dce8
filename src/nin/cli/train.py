"""The commands that train: `train`, `demo` and `reproduce`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

import nin
from nin.cli.options import Data, Device, Exclude, GroupPattern, Groups, Json, LabelPattern, Labels, MultiLabel, option
from nin.cli.printing import print_json, print_table
from nin.console import discard
from nin.errors import InputError


def train(
    data: Data,
    out: Annotated[Path, option("A new folder for the run.", metavar="RUN")],
    recipe: Annotated[
        str | None,
        option("fast (the default), quick, sprint, best, keras, keras-bn, paper, maxout, ... or a TOML file."),
    ] = None,
    arch: Annotated[str | None, option("nin-fast (the default), nin-tiny, nin, nin-bn, ... or a TOML file.")] = None,
    epochs: Annotated[int | None, option("Passes over the training images.")] = None,
    size: Annotated[str | None, option("What whole images are resized to.", metavar="N|HxW")] = None,
    val: Annotated[float | None, option("The part held out for validation: up to 0.1 by default, 0 for none.")] = None,
    seed: Annotated[int | None, option("Fixes the weights, the order and the augmentation: 0 by default.")] = None,
    batch_size: Annotated[int | None, option("Images in a step, over all processes.")] = None,
    lr: Annotated[float | None, option("The peak learning rate.")] = None,
    device: Device = None,
    flip: Annotated[bool | None, option("Mirror images: off, except for named sets where it is safe.")] = None,
    init: Annotated[str | None, option("Fine-tune this model.", metavar="MODEL")] = None,
    backbone: Annotated[
        str | None, option("Build on a pretrained network: auto, or a timm name.", metavar="NAME")
    ] = None,
    teacher: Annotated[str | None, option("Learn from this model's answers.", metavar="MODEL")] = None,
    unlabelled: Annotated[str | None, option("More images, for the teacher to answer for.", metavar="PATH")] = None,
    resume: Annotated[bool, option("Go on from the run's last checkpoint.", "--resume")] = False,
    background: Annotated[
        str | None,
        option("The class that means that nothing is present: good, ok, normal or the like.", metavar="CLASS"),
    ] = None,
    no_background: Annotated[bool, option("Treat every class alike, whatever its name.", "--no-background")] = False,
    recall: Annotated[
        float | None, option("Set the threshold to find this part of what is present.", metavar="R")
    ] = None,
    labels: Labels = None,
    groups: Groups = None,
    label_pattern: LabelPattern = None,
    group_pattern: GroupPattern = None,
    exclude: Exclude = None,
    multi_label: MultiLabel = None,
) -> None:
    """Train a classifier. What you leave out is chosen from the data."""
    if no_background and background is not None:
        raise InputError("--background and --no-background contradict each other. Give only one.")
    nin.train(
        data,
        out=out,
        recipe=recipe,
        arch=arch,
        epochs=epochs,
        size=size,
        val=val,
        seed=seed,
        batch_size=batch_size,
        lr=lr,
        device=device,
        flip=flip,
        init=init,
        backbone=backbone,
        teacher=teacher,
        unlabelled=unlabelled,
        resume=resume,
        background=False if no_background else background,
        recall=recall,
        labels=labels,
        groups=groups,
        label_pattern=label_pattern,
        group_pattern=group_pattern,
        exclude=exclude,
        multi_label=multi_label,
    )
    if os.environ.get("RANK", "0") == "0":
        try:
            print(f"Model:  {out / 'model.safetensors'}\nReport: {out / 'report.html'}", flush=True)
        except BrokenPipeError:  # the run has succeeded all the same
            discard(sys.stdout)


def demo(
    out: Annotated[Path | None, option("A new folder for the run: nin-demo by default.", metavar="DIR")] = None,
    device: Device = None,
) -> None:
    """Train on the bundled Fashion-MNIST sample, and draw the confidence maps."""
    from nin.experiments.demo import run_demo

    evaluation, folder = run_demo(out, device)
    print(evaluation.headline())
    print(f"Maps:   {folder / 'maps.png'}\nReport: {folder / 'report.html'}")
    print(f"Next:   nin predict {shlex.quote(str(folder))} {shlex.quote(str(folder / 'example.png'))}")


def reproduce(
    experiment: Annotated[str | None, Argument(metavar="EXPERIMENT", help="Leave it out for the list.")] = None,
    data: Annotated[str | None, option("A local copy of the experiment's data, or other data to try it on.")] = None,
    scale: Annotated[float, option("Shorten every arm to this part of its length.", metavar="FRACTION")] = 1.0,
    out: Annotated[Path, option("Where runs and plots go: runs/reproduce by default.", metavar="DIR")] = Path(
        "runs/reproduce"
    ),
    seed: Annotated[int, option("0 by default.")] = 0,
    device: Device = None,
    json: Json = False,
) -> None:
    """Run one of the paper's experiments, and print our figures beside its own."""
    from nin.experiments.table import EXPERIMENTS

    if experiment is None:
        print_table(("Experiment", "Shows"), ((name, e.title) for name, e in EXPERIMENTS.items()), 2)
        return
    from dataclasses import asdict

    from nin.experiments.runner import reproduce

    result = reproduce(experiment, data, scale, out, seed, device)
    if json:
        print_json(asdict(result) | {"plot": str(result.plot)})
        return
    print(result.title)
    columns = next(list(row.errors) for row in result.rows if row.errors)
    cells = (
        (
            row.arm,
            row.length,
            *(f"{row.errors[c]:.2f}" if row.errors else "failed" for c in columns),
            row.published or "-",
        )
        for row in result.rows
    )
    print_table(("Arm", "Length", *(f"{c} %" for c in columns), "Published %"), cells, 2)
    print(*result.notes, f"Plot: {result.plot}", sep="\n")
