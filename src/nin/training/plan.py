"""Everything that decides a run's result, with the recipe's open fields filled in from the data."""

import math

import numpy as np
import torch

from nin.console import log
from nin.data.augment_spec import Augmentation
from nin.data.dataset import Dataset, working_size
from nin.data.images.decode import Size
from nin.data.named import NAMED_SETS
from nin.data.reading import Reading
from nin.devices import has_bf16
from nin.errors import InputError
from nin.models.card import Card
from nin.models.spec import PATCH, Architecture
from nin.records import Record
from nin.training.recipe import Recipe

FEWEST_PATCHES = 9  # a side, for a frozen backbone
_FEWEST_STEPS = 40  # in an epoch, for a batch to be enlarged


class Plan(Record, frozen=True, kw_only=True):
    card: Card
    recipe: Recipe  # with no open fields
    seed: int
    images: int  # to train on
    data: str  # the data's fingerprint
    init: str | None = None  # the fingerprint of the model that it starts from
    teacher: str | None = None  # the fingerprint of the model that teaches it, and of the images that it is shown
    reading: Reading = Reading(first_release=True)

    @property
    def epochs(self) -> int:
        assert self.recipe.epochs is not None
        return self.recipe.epochs

    @property
    def batch_size(self) -> int:
        assert self.recipe.batch_size is not None
        return self.recipe.batch_size

    @property
    def lr(self) -> float:
        assert self.recipe.lr is not None
        return self.recipe.lr

    @property
    def augmentation(self) -> Augmentation:
        assert self.recipe.augmentation is not None
        return self.recipe.augmentation

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.images // self.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def size_at(self, step: int) -> Size:
        """Under global pooling a network takes any size, and what it learns on small images costs less."""
        spec = self.card.architecture
        if 2 * step >= self.steps:
            return spec.size
        height, width = (math.ceil(side * self.recipe.early_size) for side in spec.size)
        return height, width

    def describe(self, reason: str | None = None) -> dict[str, str]:
        spec = self.card.architecture
        task = {"Task": self.card.task.describe(self.card.classes)} if self.card.task.is_presence else {}
        network = f"{spec.name} on whole images at {spec.size[0]}x{spec.size[1]}, {spec.channels} channel(s)"
        if spec.taps:
            network += f", frozen, read at its layers {' and '.join(str(tap + 1) for tap in spec.taps)}"
        return task | {
            "Network": f"{network}, since {reason}" if reason else network,
            "Recipe": f"{self.recipe.name}: {self.epochs} epochs, batch {self.batch_size}, {self.recipe.optimizer} "
            f"at rate {self.lr:.3g}, seed {self.seed}",
            "Augmentation": self.augmentation.describe(),
            "Class balance": "small classes are drawn more often" if self.recipe.balance else "as in the data",
        }


def choose_size(typical: Size, spec: Architecture, images: int, device: torch.device) -> Size:
    """The images' own shape, at no more pixels than the network is meant for."""
    meant = round(math.sqrt(spec.size[0] * spec.size[1]))
    if spec.taps:  # a patch is coarse, so small things are enlarged, as far as the time allows
        affordable = math.sqrt(cell_budget(device) / images) * PATCH
        useful = meant if spec.attends else min(1.5 * math.sqrt(typical[0] * typical[1]), meant)
        side = round(max(FEWEST_PATCHES * PATCH, min(useful, affordable)))
        return whole_patches(working_size(typical, side, side, PATCH))
    if spec.for_detail:  # which enlarging would not add
        return working_size(typical, 1, meant)
    if spec.backbone:  # its filters were learnt on large images, so small ones are enlarged
        return working_size(typical, 128, meant, 32)
    if spec.stem:
        return working_size(typical)
    return working_size(typical, meant if meant > 64 else 1, max(meant, 32), 4)


def cell_budget(device: torch.device) -> int:
    """How many cells a frozen backbone computes in one to three minutes, on two cores or on a GPU."""
    if device.type != "cpu":
        return 20_000_000
    return 800_000 if has_bf16(device) else 600_000


def with_cells_for(typical: Size, spec: Architecture, size: Size) -> Architecture:
    """`spec` with as many patches as `size` has. It takes small images at about their own size, and enlarges them."""
    rows, columns = size[0] // PATCH, size[1] // PATCH
    cell = math.ceil(math.sqrt(typical[0] * typical[1] / (rows * columns)))
    return spec.replace(size=size) if cell >= PATCH else spec.replace(size=(rows * cell, columns * cell), cell=cell)


def whole_patches(size: Size) -> Size:
    return max(1, round(size[0] / PATCH)) * PATCH, max(1, round(size[1] / PATCH)) * PATCH


def completed(recipe: Recipe, spec: Architecture, dataset: Dataset, flip: bool | None, fine_tuning: bool) -> Recipe:
    images, counts = len(dataset.to_learn), np.bincount(dataset.to_learn.strata())
    seen, fewest, most = (5_000, 4, 20) if spec.backbone else (36_000, 20, 100)
    seen = recipe.images_seen or seen
    if recipe.pixels_seen:
        seen = min(seen, recipe.pixels_seen // spec.pixels)
    if recipe.images_seen:
        fewest, most = 10, 100
    epochs = recipe.epochs or max(1, round(recipe.length * min(max(round(seen / images), fewest), most)))
    if spec.backbone:
        batch = 16 if images < 1_000 else 32 if images < 20_000 else 64
    else:
        batch = 32 if images < 1_000 else 64 if images < 10_000 else 128 if images * epochs < 400_000 else 256
    while recipe.largest_batch and 2 * batch <= min(recipe.largest_batch, images / _FEWEST_STEPS):
        batch *= 2
    batch = recipe.batch_size or min(recipe.usual_batch or batch, max(2, images))

    lr = recipe.lr
    if lr is None and recipe.optimizer == "muon":
        lr = 0.095 * math.sqrt(batch / 256) * (1 if spec.norm else 0.3) * (0.5 if fine_tuning else 1)
    lr = lr or (0.001 if recipe.optimizer == "adam" else 0.05)

    known = NAMED_SETS.get(dataset.name or "")
    augmentation = recipe.augmentation or _augmentation(epochs, images, known is not None)
    flip = augmentation.flip if flip is None else flip
    if spec.taps:
        if flip:
            log.warning("A frozen backbone sees each image once, as it is, so --flip is not used.")
        flip = False
    augmentation = augmentation.replace(flip=bool(known and known.flip) if flip is None else flip)
    if recipe.early_size < 1 and (spec.taps or not spec.has_maps):
        raise InputError(f"{spec.name} works at one size only, so it cannot take the `early_size` of {recipe.name}.")

    uneven = known is None and counts.max() > 2 * counts[counts > 0].min()
    balance = bool(uneven) if recipe.balance is None else recipe.balance
    return recipe.replace(epochs=epochs, batch_size=batch, lr=lr, augmentation=augmentation, balance=balance)


def _augmentation(epochs: int, images: int, named: bool) -> Augmentation:
    """More of it the more often each image will be seen."""
    base = Augmentation(flip=None, alternate_flips=True, fill="reflection")
    if named or images >= 20_000:
        shift = min(max(epochs / 200, 1 / 32), 1 / 8)
        light = 0.15 if epochs > 5 else 0.0
        cutout = 0.3 if epochs > 30 else 0.0
        return base.replace(shift=shift, light=light, cutout=cutout)
    # A reflected margin would show a mirror image, which may belong to another class.
    return base.replace(fill="border", whole_pixels=False, shift=0.08, zoom=0.1, rotate=8, light=0.3)
