"""The automatic validation split."""

import os
from dataclasses import replace
from itertools import pairwise
from typing import Literal

import numpy as np
import xxhash

from nin.data.dataset import Dataset, Images
from nin.data.first_split import first_copy_pairs
from nin.data.images.copies import components
from nin.files import cache_folder, write_whole

Holdout = Literal["stratified", "last", "svhn"]

_SVHN_PER_CLASS = (400, 200)  # from `train`, and from `extra`
_REMEMBERED = np.dtype([("key", "u8"), ("held", "?")])


def default_fraction(dataset: Dataset) -> float:
    """A tenth, unless that is far more than calibration and a report need."""
    return min(0.1, max(2_000, 20 * len(dataset.classes)) / len(dataset.splits["train"]))


def with_validation(
    dataset: Dataset, fraction: float, rule: Holdout = "stratified", held_before: np.ndarray | None = None
) -> Dataset:
    """Hold out part of the training images, unless the source has a validation split.

    `held_before` has the fingerprints of the validation images of a run that is being resumed.
    """
    splits = dict(dataset.splits)
    if fraction and "val" not in splits and (images := splits.get("train")):
        if rule == "last":
            held = np.arange(len(images)) >= len(images) - round(fraction * len(images))
        elif rule == "svhn":
            held = _svhn(images)
        elif held_before is not None:
            held = np.isin(images.fact("key"), held_before)
        elif images.part.files:
            held = _remembering(images, dataset, fraction)
        else:
            held = _stratified(images, _units(images, dataset), fraction)
        if held.any() and not held.all():
            del splits["train"]
            splits = {"train": images.take(~held), "val": images.take(held), **splits}
    return replace(dataset, splits=splits)


def _svhn(images: Images) -> np.ndarray:
    held = np.zeros(len(images), bool)
    stack = np.cumsum([stack.shape[0] for stack in images.part.stacks]).searchsorted(images.places, "right")
    for i, count in enumerate(_SVHN_PER_CLASS):
        for label in np.unique(images.labels):
            members = np.flatnonzero((stack == i) & (images.labels == label))
            held[members[: min(count, len(members) // 2)]] = True
    return held


def _memory_name(dataset: Dataset, fraction: float) -> str:
    """The default fraction shrinks as a large set grows, and is still the same split."""
    which = "default" if fraction == default_fraction(dataset) else str(fraction)
    return " ".join([dataset.origin, which, *dataset.reading.replace(exclude=()).arguments()])


def _remembering(images: Images, dataset: Dataset, fraction: float) -> np.ndarray:
    """The cache remembers each file's side, so that images added later move no old one across."""
    first = cache_folder("splits") / xxhash.xxh3_64_hexdigest(os.fsencode(_memory_name(dataset, fraction)))
    path = first if dataset.reading.first_release else first.with_suffix(".2")  # 0.1.0's runs need theirs as it was
    source = path if path.exists() else first
    before = np.fromfile(source, _REMEMBERED) if source.exists() else np.empty(0, _REMEMBERED)
    now = np.empty(len(images), _REMEMBERED)
    now["key"] = images.fact("key")
    trained, validated = (np.isin(now["key"], before["key"][before["held"] == side]) for side in (False, True))
    now["held"] = _stratified(images, _units(images, dataset), fraction, trained, validated)
    write_whole(path, np.concatenate([before[~np.isin(before["key"], now["key"])], now]).tobytes())
    return now["held"]


def _stratified(
    images: Images,
    unit: np.ndarray,
    fraction: float,
    trained: np.ndarray | None = None,
    validated: np.ndarray | None = None,
) -> np.ndarray:
    """Fill each class's share with whole units (a group, or a picture's copies), in the order of their fingerprints.

    So the split does not depend on the seed, or on the files' names and order. A class always keeps an image to
    train on, and from four images up it gets one to validate on if its units allow.
    """
    labels, keys = images.strata(), images.fact("key")
    counts = np.bincount(labels)
    wanted = np.minimum(np.maximum(np.rint(counts * fraction), counts >= 4), counts - 1).astype(int)
    held, settled = np.zeros(len(images), bool), np.zeros(len(images), bool)
    if trained is not None and validated is not None:
        held = np.isin(unit, unit[validated]) & ~np.isin(unit, unit[trained])
        emptied = np.bincount(labels[~held], minlength=len(counts))[labels] == 0
        held &= ~np.isin(unit, unit[emptied])
        # A unit that was on both sides has only now been found to be one, and is placed afresh.
        settled = np.isin(unit, unit[trained]) ^ np.isin(unit, unit[validated])
    have = np.bincount(labels[held], minlength=len(counts))

    rank = np.full(unit.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(rank, unit, keys)
    order = np.flatnonzero(~settled)[np.lexsort((unit[~settled], rank[unit[~settled]]))]
    edges = np.flatnonzero(np.diff(unit[order], prepend=-1, append=-1)).tolist()
    for start, stop in pairwise(edges):
        members = order[start:stop]
        if stop - start == 1:
            if have[label := labels[members[0]]] < wanted[label]:
                held[members], have[label] = True, have[label] + 1
            continue
        classes, added = np.unique(labels[members], return_counts=True)
        before, after, goal = have[classes], have[classes] + added, wanted[classes]
        nearer = np.abs(after - goal).sum() < np.abs(before - goal).sum()
        first = (before == 0).all() and goal.any() and (2 * after <= counts[classes]).all()
        if (nearer or first) and (after < counts[classes]).all():
            held[members], have[classes] = True, after
    return held


def _units(images: Images, dataset: Dataset) -> np.ndarray:
    if dataset.reading.first_release:
        pairs = [first_copy_pairs(images), images.named_alike(images.part.groups)]
        return components(len(images), np.concatenate(pairs))
    return images.kin(images.part.folds)
