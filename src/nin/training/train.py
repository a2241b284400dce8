"""`nin.train`: from data and options to a finished run."""

import errno
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nin import __version__
from nin.console import log
from nin.data.dataset import Dataset
from nin.data.images.decode import Size
from nin.data.inspection import Inspection, inspect_dataset
from nin.data.reading import Reading, with_labels
from nin.data.sources import open_source
from nin.errors import InputError, TrainingError
from nin.formats import locate
from nin.formats.safetensors import load_model
from nin.inference import classifier
from nin.inference.classifier import Classifier
from nin.inference.seen import sketches_of
from nin.inference.torch_engine import TorchEngine
from nin.models.model import Model
from nin.models.spec import Architecture, parse_size
from nin.training.advice import advice
from nin.training.cells import Job, on_cells
from nin.training.choice import Choice, choose_network
from nin.training.distributed import Team, joined
from nin.training.finish import finish
from nin.training.initialize import initialize
from nin.training.loop import fit
from nin.training.path import computing_on, trains_in_bf16
from nin.training.plan import Plan
from nin.training.recipe import Recipe
from nin.training.request import Request
from nin.training.ridge import solve_class_layer
from nin.training.run import Run
from nin.training.side_by_side import side_by_side
from nin.training.teacher import Teacher

PathLike = str | os.PathLike


def train(
    data: Any,
    labels: Any = None,
    *,
    out: PathLike | None = None,
    recipe: PathLike | Recipe | None = None,
    arch: PathLike | Architecture | None = None,
    epochs: int | None = None,
    size: int | str | Size | None = None,
    val: float | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    device: str | None = None,
    flip: bool | None = None,
    init: PathLike | None = None,
    backbone: str | None = None,
    teacher: PathLike | None = None,
    unlabelled: Any = None,
    resume: bool = False,
    background: str | bool | None = None,
    recall: float | None = None,
    groups: str | None = None,
    label_pattern: str | None = None,
    group_pattern: str | None = None,
    exclude: str | Iterable[str] | None = None,
    multi_label: bool | None = None,
) -> Classifier:
    """Train a classifier. The arguments are those of `nin train`; whatever is left out is chosen from the data.

    `data` is a path, the name of a set, or arrays: `train(images, labels)`, `train((images, labels))`, or a mapping
    with Keras's keys. With a path, `labels` names a column. Without `out`, nothing is written.
    """
    if isinstance(labels, os.PathLike) or (isinstance(labels, str) and re.fullmatch(r"runs?([/\\].*)?|.*/", labels)):
        raise InputError(f"The second argument gives the labels. Name the run's folder: out={str(labels)!r}.")
    if unlabelled is not None and teacher is None:
        raise InputError("Unlabelled images need a model to answer for them. Add --teacher MODEL.")
    data, column = with_labels(data, labels)
    reading = Reading.of(
        labels=column,
        groups=groups,
        label_pattern=label_pattern,
        group_pattern=group_pattern,
        exclude=exclude,
        multi_label=multi_label,
    )
    request = Request(
        recipe=recipe,
        changes={"epochs": epochs, "val": val, "batch_size": batch_size, "lr": lr, "recall": recall},
        arch=arch,
        backbone=backbone,
        source=load_model(locate(init)) if init else None,
        size=None if size is None else parse_size(size),
        flip=flip,
        seed=seed,
        background=background,
    )
    run = Run(None if out is None else Path(out).expanduser())
    with joined(device) as team, _explained(run), closing(run):
        finished = team.from_leader(lambda: run.claim(resume))
        earlier = team.from_leader(run.earlier_plan)
        listing = open_source(data, reading.over(earlier.reading) if earlier else reading)
        if teacher is not None:
            request = replace(request, teacher=Teacher(teacher, unlabelled, team.device))
        request, reason = Choice(request) if earlier else choose_network(request, listing, team)
        plan, dataset = request.resolve(listing, earlier, team.from_leader(run.held_out), team.device)
        if earlier:
            run.check_same(earlier, plan)
        if finished:
            log.info(f"{run.folder} has finished already; there is nothing to resume.")
            return classifier.load(str(run.folder), str(team.device))
        if plan.batch_size < 2 * team.size:
            raise InputError(f"{team.size} processes need a --batch-size of at least {2 * team.size}.")
        trained = _carry_out(plan, dataset, request, team, run, reason)
    if not dataset.name and (next_step := advice(plan, trained.history, data, run.folder)):
        log.info(next_step)
    return trained


def _carry_out(plan: Plan, dataset: Dataset, request: Request, team: Team, run: Run, reason: str | None) -> Classifier:
    inspection, source = inspect_dataset(dataset), request.source
    start = team.from_leader(run.restore)
    bf16 = trains_in_bf16(plan, team.device, start)
    processes = f" x {team.size}" if team.size > 1 else ""
    hardware = f"{team.device}{processes}, {'bfloat16' if bf16 else 'float32'}"
    _introduce(inspection, plan.describe(reason) | {"Device": hardware})
    with computing_on(team.device, bf16):
        torch.manual_seed(plan.seed)
        model = Model.create(plan.card)
        is_frozen = bool(plan.card.architecture.taps)
        if is_frozen or not start:  # a frozen backbone is in no checkpoint
            initialize(model, plan.recipe.init, dataset.to_learn, source, team.device)
        if start:
            log.info(f"Resuming from step {start.step:,} of {plan.steps:,}.")
        else:
            held_out = dataset.splits["val"].fact("key") if "val" in dataset.splits else np.empty(0, np.uint64)
            team.from_leader(lambda: run.begin(plan, held_out))
        job = Job(model, plan, dataset)
        if is_frozen:
            job = on_cells(job, team.device, bf16)
        solved = None
        if plan.card.architecture.attends:
            solved = solve_class_layer(job.model, job.dataset.splits["train"], plan.recipe.balance)
        history = fit(*job, team, run if team.leads else Run(None), start, bf16)
        model.network.zero_grad()
        made = plan.describe(reason)
        if solved:
            made["Cross-validation"] = solved
            log.info(f"Cross-validation: {solved}")
        made |= {"Device": hardware, "Software": f"nin {__version__}, PyTorch {torch.__version__}"}
        model.card, model.seen = team.from_leader(
            lambda: finish(model, plan, dataset, inspection, history, made, source, run.folder, team.device)
        )
    engine = TorchEngine(model, team.device)
    if request.teacher and team.leads and log.isEnabledFor(logging.INFO):
        for line in side_by_side(request.teacher, engine, dataset):
            log.info(line)
    return Classifier(engine, history, sketches_of(dataset.splits["train"]))


def _introduce(inspection: Inspection, choices: dict[str, str]) -> None:
    log.info(inspection.headline())
    for line in inspection.account():
        log.info(line)
    for concern in inspection.concerns():
        log.warning(concern)
    for name, choice in choices.items():
        log.info(f"{name}: {choice}")


@contextmanager
def _explained(run: Run) -> Iterator[None]:
    """Give a full disk or exhausted memory its remedy."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        kept = " The last checkpoint is kept." * run.has_progress()
        raise TrainingError(f"The disk is full ({error.strerror}).{kept} Free some space and add --resume.") from None
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, (MemoryError, torch.OutOfMemoryError)) and "allocate memory" not in str(error):
            raise
        kept = "The last checkpoint is kept: free some and add --resume, or start" if run.has_progress() else "Try"
        raise TrainingError(f"Out of memory. {kept} again with a smaller --batch-size or --size.") from None
