"""From what the user asked for, and the data, to a plan."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from nin.console import log
from nin.data.dataset import Dataset, load, typical_size, with_kin
from nin.data.images.decode import Size
from nin.data.listing import Listing
from nin.data.splits import default_fraction, with_validation
from nin.errors import InputError, some
from nin.formats.safetensors import checksum
from nin.models.card import Card, Preprocessing
from nin.models.model import Model
from nin.models.network import check_size
from nin.models.spec import Architecture
from nin.models.table import adapted, find_architecture, on_backbone
from nin.training.plan import Plan, choose_size, completed
from nin.training.recipe import Recipe
from nin.training.recipes import RECIPES, find_recipe


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `nin train`, with None for each that was left out. A slip shows before any data is read."""

    recipe: str | os.PathLike | Recipe | None
    changes: dict[str, Any]  # to the recipe's fields
    arch: str | os.PathLike | Architecture | None
    backbone: str | None
    source: Model | None  # to fine-tune
    size: Size | None
    flip: bool | None
    seed: int | None

    def __post_init__(self) -> None:
        networks = {"--arch": self.arch, "--init": self.source, "--backbone": self.backbone}
        if len(given := [option for option, value in networks.items() if value]) > 1:
            raise InputError(f"{given[0]} and {given[1]} each choose the network. Give only one.")
        if self.seed is not None and not (isinstance(self.seed, (int, np.integer)) and 0 <= self.seed < 2**63):
            raise InputError(f"The seed must be a whole number from 0 up, not {self.seed!r}.")
        self._architecture(self._recipe(None, None), None)

    def resolve(self, listing: Listing, earlier: Plan | None, held_before: np.ndarray | None) -> tuple[Plan, Dataset]:
        """What is left out, or given only by name, comes from the plan of a run that is being resumed."""
        if "train" not in listing.parts:
            raise InputError(f"The data has no training split, only {some(listing.parts)}. Pass the whole set.")
        recipe, source = self._recipe(listing.name, earlier), self.source
        spec = self._architecture(recipe, earlier)
        size = self._size(listing, spec, earlier)
        check_size(adapted(spec, size, classes=max(2, len(listing.classes))))
        dataset = load(listing, size, spec.channels if source else None, earlier.card.tones if earlier else None)
        classes = _classes(dataset, source)
        dataset = with_kin(dataset.with_classes(classes))
        val = default_fraction(dataset) if recipe.val is None else recipe.val
        dataset = with_validation(dataset, val, recipe.holdout, held_before)
        if val and "val" not in dataset.splits and any(dataset.splits["train"].part.groups):
            log.warning("No group can be held out and leave its classes some images, so there is no validation.")
        spec = adapted(spec, size, dataset.channels, len(classes), keep_strides=source is not None)
        preprocessing: Preprocessing = "standardize" if spec.backbone else recipe.preprocessing
        card = Card(
            architecture=spec,
            classes=classes,
            preprocessing=source.card.preprocessing if source else preprocessing,
            value_range=dataset.tones.value_range,
            dimmest=dataset.tones.dimmest,
            backdrop=dataset.tones.backdrop,
        )
        plan = Plan(
            card=card,
            recipe=completed(recipe.replace(arch=spec.name, val=val), spec, dataset, self.flip, source is not None),
            seed=int(self.seed) if self.seed is not None else earlier.seed if earlier else 0,
            images=len(dataset.splits["train"]),
            data=dataset.fingerprint(),
            init=checksum(source.state_dict()) if source else None,
            reading=listing.reading,
        )
        return plan, dataset

    def _recipe(self, dataset: str | None, earlier: Plan | None) -> Recipe:
        pretrained = self.backbone or (self.source and self.source.card.architecture.backbone)
        recipe = find_recipe(self.recipe or ("finetune" if pretrained else "fast"), dataset)
        if earlier and (self.recipe is None or (self.recipe in list(RECIPES) and recipe.name == earlier.recipe.name)):
            recipe = earlier.recipe
        return recipe.replace(**{name: value for name, value in self.changes.items() if value is not None}).checked()

    def _architecture(self, recipe: Recipe, earlier: Plan | None) -> Architecture:
        if self.source:
            return self.source.card.architecture
        name = self.backbone or self.arch
        if earlier and name in (None, earlier.card.architecture.name):
            return earlier.card.architecture
        return on_backbone(self.backbone) if self.backbone else find_architecture(name or recipe.arch)

    def _size(self, listing: Listing, spec: Architecture, earlier: Plan | None) -> Size:
        tied = self.source and (not spec.has_maps or self.source.card.preprocessing == "gcn-zca")
        if tied and self.size not in (None, spec.size):
            raise InputError(f"The --init model works only at {spec.size[0]}x{spec.size[1]}. Leave --size out.")
        if self.size:
            return self.size
        if earlier:
            return earlier.card.architecture.size
        return spec.size if self.source else choose_size(typical_size(listing), spec)


def _classes(dataset: Dataset, source: Model | None) -> tuple[str, ...]:
    """Those that have training images, or all of a named set's. A fine-tuned model keeps its own order if it can."""
    counts = dataset.counts("train") if "train" in dataset.splits else np.zeros(len(dataset.classes))
    present = tuple(name for name, count in zip(dataset.classes, counts, strict=True) if count)
    if len(present) < 2:
        raise InputError(
            f"Training needs readable images of two or more classes; found {some(present) or 'none'}. "
            "Pass the folder that holds the class folders."
        )
    classes = dataset.classes if dataset.name else present
    if missing := sorted(set(dataset.classes) - set(classes)):
        log.warning(f"The model will not know these classes, which have no readable training images: {some(missing)}")
    return source.card.classes if source and set(classes) == set(source.card.classes) else classes
