"""Choose the network for what is present: one that sees detail, or one that sees the whole picture."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from nin.console import log, quietly
from nin.data.dataset import Dataset, Images, typical_size
from nin.data.listing import Listing
from nin.errors import LearningError
from nin.inference.scoring import Evaluation, score
from nin.inference.torch_engine import TorchEngine
from nin.models.model import Model
from nin.training.distributed import Team
from nin.training.initialize import initialize
from nin.training.loop import fit
from nin.training.path import computing_on, trains_in_bf16
from nin.training.request import Request
from nin.training.run import Run

_SMALLEST_SIDE = 96  # under this, a cell of either network sees most of the picture
_TRIAL_IMAGES, _TRIAL_EPOCHS = 4_000, 10
_GOOD_AUC = 0.9
# Only the network for detail points truly, and it is the slower to learn. So the other must win by a long way.
_CLEAR_LEAD = 0.1
_FOUND, _LOST = 0.8, 0.55  # AUCs


class Choice(NamedTuple):
    request: Request
    reason: str | None = None


class Trial(NamedTuple):
    auc: float  # on the validation images
    minds_mirrors: bool = False  # some class is no longer found in mirrored images


def choose_network(request: Request, listing: Listing, team: Team) -> Choice:
    """The request with its recipe filled in, if the user left the network open and the task is what is present."""
    if not request.leaves_the_network_open or "train" not in listing.parts or not request.looks_for_things(listing):
        return Choice(request)
    height, width = typical_size(listing)
    if math.sqrt(height * width) < _SMALLEST_SIDE:
        return Choice(request, f"pictures of {height}x{width} have no detail that this network would lose")
    detail = replace(request, recipe="detail")
    log.info("Trying a network for whole pictures and one for details.")
    whole = _trial(request, listing, team)
    fine = _trial(detail, listing, team) if whole else None
    if whole is None or fine is None:
        return Choice(detail, f"what is present may be a few pixels of these {height}x{width}")
    trials = f"short trials had a validation AUC of {whole.auc:.2f} on shrunken pictures, and {fine.auc:.2f} on details"
    if whole.auc >= _GOOD_AUC and whole.auc - fine.auc > _CLEAR_LEAD:
        return Choice(request, trials)
    if request.flip is None and not listing.reading.multi_label:  # a fault is still a fault in a mirror, as a rule
        detail = replace(detail, flip=not (whole.minds_mirrors or fine.minds_mirrors))
    return Choice(detail, f"it points more exactly, and {trials}")


def _trial(request: Request, listing: Listing, team: Team) -> Trial | None:
    """A short run, if there is a validation split to judge it by."""
    untested = replace(listing, parts={split: part for split, part in listing.parts.items() if split != "test"})
    with quietly():
        plan, dataset = request.resolve(untested, None, None, team.device)
        if (images := dataset.splits.get("val")) is None:
            return None
        epochs = max(1, min(round(_TRIAL_IMAGES / plan.images), _TRIAL_EPOCHS, plan.epochs // 3))
        plan = plan.replace(recipe=plan.recipe.replace(epochs=epochs))
        training = replace(dataset, splits={"train": dataset.splits["train"]})
        bf16 = trains_in_bf16(plan, team.device, None)
        with computing_on(team.device, bf16):
            torch.manual_seed(plan.seed)
            model = Model.create(plan.card)
            initialize(model, plan.recipe.init, training.to_learn, None, team.device)
            try:
                fit(model, plan, training, team, Run(None), None, bf16)
            except LearningError:
                return Trial(0.5)
            return team.from_leader(lambda: _judged(TorchEngine(model, team.device), images, dataset))


def _judged(engine: TorchEngine, images: Images, dataset: Dataset) -> Trial | None:
    def scored(*mirrored_axes: int) -> Evaluation:
        logits = (engine(np.flip(pixels, mirrored_axes))[0] for pixels in images.batches(engine.batch_size))
        return score(logits, images, "val", dataset, engine.card.task)

    plain = scored()
    if plain.auc is None:
        return None
    for mirrored in (scored(1), scored(2)):
        for before, after in zip(plain.classes, mirrored.classes, strict=True):
            if before.auc is not None and after.auc is not None and before.auc >= _FOUND and after.auc <= _LOST:
                return Trial(plain.auc, minds_mirrors=True)
    return Trial(plain.auc)
