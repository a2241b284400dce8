"""`nin.train`: from data and options to a finished run."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nin import __version__, kernels
from nin.console import log
from nin.data.dataset import Dataset, load, typical_size
from nin.data.decode import Size
from nin.data.inspection import Inspection, inspect_dataset
from nin.data.listing import Listing
from nin.data.sources import open_source
from nin.data.splits import with_validation
from nin.devices import choose_device, has_bf16
from nin.errors import InputError, TrainingError, some
from nin.formats import locate
from nin.formats.safetensors import checksum, load_model
from nin.inference import classifier
from nin.inference.classifier import Classifier
from nin.inference.torch_engine import TorchEngine
from nin.models.card import Card
from nin.models.model import Model
from nin.models.network import check_size
from nin.models.spec import Architecture, parse_size
from nin.models.table import adapted, find_architecture, on_backbone
from nin.training.distributed import Team, joined
from nin.training.finish import finish
from nin.training.initialize import initialize
from nin.training.loop import fit
from nin.training.plan import Plan, choose_size, completed
from nin.training.recipe import Recipe
from nin.training.recipes import find_recipe
from nin.training.run import Run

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
    seed: int = 0,
    batch_size: int | None = None,
    lr: float | None = None,
    device: str | None = None,
    flip: bool | None = None,
    init: PathLike | None = None,
    backbone: str | None = None,
    resume: bool = False,
) -> Classifier:
    """Train a classifier. The arguments are those of `nin train`; whatever is left out is chosen from the data.

    `data` is a path, the name of a set, or arrays: `train(images, labels)`, `train((images, labels))`, or a mapping
    with Keras's keys. Without `out`, nothing is written.
    """
    if isinstance(labels, (str, os.PathLike)):
        raise InputError(f"The second argument is an array of labels. Name the run's folder: out={str(labels)!r}.")
    if len(chosen := [name for name, v in (("arch", arch), ("init", init), ("backbone", backbone)) if v]) > 1:
        raise InputError(f"--{chosen[0]} and --{chosen[1]} each choose the network. Give only one.")
    if not isinstance(seed, (int, np.integer)) or not 0 <= seed < 2**63:
        raise InputError(f"The seed must be a whole number from 0 up, not {seed!r}.")
    source = load_model(locate(init)) if init else None
    spec = source.card.architecture if source else on_backbone(backbone) if backbone else None
    spec = find_architecture(arch) if arch else spec
    options = {"epochs": epochs, "val": val, "batch_size": batch_size, "lr": lr}
    options = {name: value for name, value in options.items() if value is not None}
    recipe = recipe or ("finetune" if spec and spec.backbone else "fast")
    find_recipe(recipe).replace(**options).checked()  # a slip in an option shows before any data is read
    wanted_size = None if size is None else parse_size(size)

    run = Run(None if out is None else Path(out).expanduser())
    with joined(choose_device(device)) as team, _explained(run), ExitStack() as stack:
        stack.callback(run.release)
        finished = team.from_leader(lambda: run.claim(resume))
        listing = open_source(data if labels is None else (data, labels))
        steps = find_recipe(recipe, listing.name).replace(**options).checked()
        dataset, card = _prepare(listing, steps, spec or find_architecture(steps.arch), wanted_size, source)
        plan = Plan(
            card=card,
            recipe=completed(
                steps.replace(arch=card.architecture.name), card.architecture, dataset, flip, bool(source)
            ),
            seed=int(seed),
            images=len(dataset.splits["train"]),
            data=dataset.fingerprint(),
            init=checksum(source.state_dict()) if source else None,
        )
        if plan.batch_size < 2 * team.size:
            raise InputError(f"{team.size} processes need a --batch-size of at least {2 * team.size}.")
        team.from_leader(lambda: run.check_same(plan))
        if finished:
            log.info(f"{run.folder} has finished already; there is nothing to resume.")
            return classifier.load(str(run.folder), str(team.device))
        return _carry_out(plan, dataset, source, team, run)


def _prepare(
    listing: Listing, recipe: Recipe, spec: Architecture, size: Size | None, source: Model | None
) -> tuple[Dataset, Card]:
    """The decoded and split data, and the card of the model that it calls for."""
    if "train" not in listing.parts:
        raise InputError(f"The data has no training images, only {some(listing.parts)}. Pass the folder of all splits.")
    if source and size not in (None, spec.size) and (not spec.has_maps or source.card.preprocessing == "gcn-zca"):
        raise InputError(f"The model given by --init works only at {spec.size[0]}x{spec.size[1]}. Leave --size out.")
    size = size or (spec.size if source else choose_size(typical_size(listing), spec))
    check_size(adapted(spec, size, classes=max(2, len(listing.classes))))
    dataset = load(listing, size, spec.channels if source else None)
    counts = dataset.counts("train") if "train" in dataset.splits else np.zeros(len(dataset.classes))
    classes = tuple(name for name, count in zip(dataset.classes, counts, strict=True) if count or dataset.name)
    if np.count_nonzero(counts) < 2:
        found = some(name for name, count in zip(dataset.classes, counts, strict=True) if count) or "none"
        raise InputError(
            f"Training needs readable images of two or more classes; found {found}. "
            "Pass the folder that holds the class folders."
        )
    if missing := [name for name in dataset.classes if name not in classes]:
        log.warning(f"The model will not know these classes, which have no readable training images: {some(missing)}")
    if source and set(classes) == set(source.card.classes):
        classes = source.card.classes
    dataset = with_validation(dataset.with_classes(classes), recipe.val, recipe.holdout)
    shape = {"size": size, "channels": dataset.channels, "classes": len(classes)}
    return dataset, Card(
        architecture=spec.replace(**shape) if source else adapted(spec, **shape),  # type: ignore[arg-type]
        classes=classes,
        preprocessing=source.card.preprocessing if source else "standardize" if spec.backbone else recipe.preprocessing,
        value_range=dataset.value_range,
    )


def _carry_out(plan: Plan, dataset: Dataset, source: Model | None, team: Team, run: Run) -> Classifier:
    inspection, bf16 = inspect_dataset(dataset), has_bf16(team.device)
    hardware = f"{team.device}{f' x {team.size}' * (team.size > 1)}, {'bfloat16' if bf16 else 'float32'}"
    _introduce(inspection, plan.describe() | {"Device": hardware})
    start = team.from_leader(run.restore)
    gpus = [team.device] if team.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.enable_grad(), kernels.keeping_freed_memory():
        torch.manual_seed(plan.seed)
        model = Model.create(plan.card)
        if start:
            log.info(f"Resuming from step {start.step:,} of {plan.steps:,}.")
        else:
            initialize(model, plan.recipe.init, dataset.splits["train"], source)
            team.from_leader(lambda: run.begin(plan))
        history = fit(model, plan, dataset, team, run if team.leads else Run(None), start, bf16)
        model.network.zero_grad()
        made = plan.describe() | {"Device": hardware, "Software": f"nin {__version__}, PyTorch {torch.__version__}"}
        model.card, model.seen = team.from_leader(
            lambda: finish(model, plan, dataset, inspection, history, made, source, run.folder, team.device)
        )
    return Classifier(TorchEngine(model, team.device), history)


def _introduce(inspection: Inspection, choices: dict[str, str]) -> None:
    log.info(inspection.headline())
    for concern in inspection.concerns():
        log.warning(concern)
    if inspection.value_range:
        log.info("Images of more than 8 bits run from {:g} (black) to {:g} (white)".format(*inspection.value_range))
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
