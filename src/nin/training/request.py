"""From what the user asked for, and the data, to a plan."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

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
from nin.models.table import AUTO, adapted, can_find_things, find_architecture, for_task, on_backbone
from nin.tasks.background import find_background
from nin.tasks.task import Task
from nin.training.plan import Plan, choose_size, completed, whole_patches, with_cells_for
from nin.training.recipe import Recipe
from nin.training.recipes import RECIPES, find_recipe
from nin.training.teacher import Teacher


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
    background: str | bool | None = None  # False for none
    teacher: Teacher | None = None

    def __post_init__(self) -> None:
        networks = {"--arch": self.arch, "--init": self.source, "--backbone": self.backbone}
        if len(given := [option for option, value in networks.items() if value]) > 1:
            raise InputError(f"{given[0]} and {given[1]} each choose the network. Give only one.")
        if self.teacher and self.backbone:
            raise InputError("--teacher trains a network of nin's own, so it takes no --backbone. Give only one.")
        if self.seed is not None and not (isinstance(self.seed, (int, np.integer)) and 0 <= self.seed < 2**63):
            raise InputError(f"The seed must be a whole number from 0 up, not {self.seed!r}.")
        self._architecture(self._recipe(None, None), None)

    @property
    def leaves_the_network_open(self) -> bool:
        return not (self.recipe or self.arch or self.backbone or self.source)

    def looks_for_things(self, listing: Listing) -> bool:
        """Whether the task will be what is present."""
        return bool(listing.reading.multi_label) or find_background(listing.classes, self.background) is not None

    def resolve(
        self, listing: Listing, earlier: Plan | None, held_before: np.ndarray | None, device: torch.device
    ) -> tuple[Plan, Dataset]:
        """What is left out, or given only by name, comes from the plan of a run that is being resumed."""
        if "train" not in listing.parts:
            raise InputError(f"The data has no training split, only {some(listing.parts)}. Pass the whole set.")
        if earlier and earlier.teacher and not self.teacher:
            raise InputError("This run has a teacher. Repeat its --teacher, and its --unlabelled if it had any.")
        for_detail = self.looks_for_things(listing)
        recipe, source = self._recipe(listing.name, earlier, for_detail), self.source
        spec = self._architecture(recipe, earlier, for_detail)
        size = self._size(listing, spec, earlier, device)
        if spec.attends and not (self.size or earlier or source):
            spec = with_cells_for(typical_size(listing), spec, size)
            size = spec.size
        check_size(adapted(spec, size, classes=max(2, len(listing.classes))))
        dataset = load(listing, size, spec.channels if source else None, earlier.card.tones if earlier else None)
        classes, task = self._task(dataset, spec, earlier)
        if recipe.recall and not task.is_presence:
            raise InputError("--recall is about what is present. Name the class without it: --background CLASS.")
        dataset = with_kin(dataset.with_classes(classes))
        val = default_fraction(dataset) if recipe.val is None else recipe.val
        dataset = with_validation(dataset, val, recipe.holdout, held_before)
        if val and "val" not in dataset.splits and any(dataset.splits["train"].part.groups):
            log.warning("No group can be held out and leave its classes some images, so there is no validation.")
        if recipe.recall and "val" not in dataset.splits:
            raise InputError("--recall sets a threshold on the validation images, and there are none. Raise --val.")
        spec = adapted(spec, size, dataset.channels, len(classes), keep_strides=source is not None)
        spec = for_task(spec, task)
        preprocessing: Preprocessing = "standardize" if spec.backbone else recipe.preprocessing
        card = Card(
            architecture=spec,
            classes=classes,
            task=task,
            preprocessing=source.card.preprocessing if source else preprocessing,
            value_range=dataset.tones.value_range,
            dimmest=dataset.tones.dimmest,
            backdrop=dataset.tones.backdrop,
        )
        flip, lesson = self.flip, None
        if self.teacher:
            lesson = self.teacher.lesson(dataset)
            dataset = replace(dataset, taught=lesson.images)
            is_flip_open = flip is None and recipe.augmentation is None
            if is_flip_open and self.teacher.allows_mirrors(lesson.newest):
                flip = True
        plan = Plan(
            card=card,
            recipe=completed(recipe.replace(arch=spec.name, val=val), spec, dataset, flip, source is not None),
            seed=int(self.seed) if self.seed is not None else earlier.seed if earlier else 0,
            images=len(dataset.to_learn),
            data=dataset.fingerprint(),
            init=checksum(source.state_dict()) if source else None,
            teacher=lesson.fingerprint if lesson else None,
            reading=listing.reading,
        )
        check_size(spec.replace(size=plan.size_at(0)))
        return plan, dataset

    def _task(self, dataset: Dataset, spec: Architecture, earlier: Plan | None) -> tuple[tuple[str, ...], Task]:
        classes = _classes(dataset, self.source)
        if earlier and self.background is None and not dataset.is_multi_label and earlier.card.classes == classes:
            return classes, earlier.card.task
        asked = self.background
        if asked is None and self.source and self.source.card.classes == classes and not dataset.is_multi_label:
            return classes, self.source.card.task.replace(thresholds=())
        if asked is None and not dataset.is_multi_label and not can_find_things(spec):
            asked = False
        background = find_background(classes, asked)
        if not dataset.is_multi_label:
            return classes, Task() if background is None else Task(kind="background", background=background)
        if background is not None and len(classes) > 1:
            labels = dataset.splits["train"].labels
            is_alone = (labels[labels[:, dataset.classes.index(classes[background])]].sum(1) == 1).all()
            if asked or is_alone:
                log.info(f"The label {classes[background]} is taken to mean that nothing is present.")
                classes = classes[:background] + classes[background + 1 :]
        return classes, Task(kind="labels")

    def _recipe(self, dataset: str | None, earlier: Plan | None, for_detail: bool = False) -> Recipe:
        recipe = find_recipe(self.recipe or self._usual_recipe(for_detail), dataset)
        if earlier and (self.recipe is None or (self.recipe in list(RECIPES) and recipe.name == earlier.recipe.name)):
            recipe = earlier.recipe
        return recipe.replace(**{name: value for name, value in self.changes.items() if value is not None}).checked()

    def _usual_recipe(self, for_detail: bool) -> str:
        spec = self.source.card.architecture if self.source else None
        if self.backbone:
            spec = on_backbone(self.backbone, for_detail)
        if spec and spec.attends:
            return "probe"
        if spec and spec.backbone:
            return "frozen" if spec.taps else "finetune"
        if spec is None and self.arch:
            spec = find_architecture(self.arch)
        if spec and spec.for_detail:
            return "detail"
        return "taught" if self.teacher and (spec is None or spec.has_maps) else "fast"

    def _architecture(self, recipe: Recipe, earlier: Plan | None, for_detail: bool = False) -> Architecture:
        if self.source:
            return self.source.card.architecture
        name = self.backbone or self.arch
        if earlier and (
            name in (None, earlier.card.architecture.name) or (name == AUTO and earlier.card.architecture.taps)
        ):
            return earlier.card.architecture
        return on_backbone(self.backbone, for_detail) if self.backbone else find_architecture(name or recipe.arch)

    def _size(self, listing: Listing, spec: Architecture, earlier: Plan | None, device: torch.device) -> Size:
        tied = self.source and (not spec.has_maps or spec.taps or self.source.card.preprocessing == "gcn-zca")
        if tied and self.size not in (None, spec.size):
            raise InputError(f"The --init model works only at {spec.size[0]}x{spec.size[1]}. Leave --size out.")
        if self.size and spec.taps:  # a transformer takes whole patches
            return whole_patches(self.size)
        if self.size:
            return self.size
        if earlier:
            return earlier.card.architecture.size
        if self.source:
            return spec.size
        images = len(listing.parts["train"].labels)
        return choose_size(typical_size(listing), spec, images, device)


def _classes(dataset: Dataset, source: Model | None) -> tuple[str, ...]:
    """Those that have training images, or all of a named set's. A fine-tuned model keeps its own order if it can."""
    counts = dataset.counts("train") if "train" in dataset.splits else np.zeros(len(dataset.classes))
    present = tuple(name for name, count in zip(dataset.classes, counts, strict=True) if count)
    if len(present) < (1 if dataset.is_multi_label else 2):
        raise InputError(
            f"Training needs readable images of two or more classes; found {some(present) or 'none'}. "
            "Pass the folder that holds the class folders."
        )
    classes = dataset.classes if dataset.name else present
    if missing := sorted(set(dataset.classes) - set(classes)):
        log.warning(f"The model will not know these classes, which have no readable training images: {some(missing)}")
    return source.card.classes if source and set(classes) == set(source.card.classes) else classes
