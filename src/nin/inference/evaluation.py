"""Accuracy and its companions, on images that the model was not trained on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from nin.console import log, progress
from nin.data.dataset import Dataset, Images, load
from nin.data.listing import Listing
from nin.data.sources import open_source
from nin.errors import InputError, some
from nin.inference.engine import Engine, log_softmax
from nin.models.card import Card

_BINS = 10
_WHICH = {"test": "test images", "val": "validation images", "all": "images (all of them)", "train": "training images"}


@dataclass(frozen=True)
class ClassScore:
    name: str
    count: int
    precision: float | None  # None where there was nothing to divide by
    recall: float | None
    f1: float | None


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    count: int
    split: str  # "test", "val", "all", or "train" if the model was trained on every one of the images
    trained_on: int  # how many of the images it was trained on
    interval: tuple[float, float]  # Wilson's, at 95%
    balanced_accuracy: float  # the mean recall of the classes present
    loss: float
    calibration_error: float
    classes: list[ClassScore] = field(repr=False)
    confusions: list[tuple[str, str, int]] = field(repr=False)  # (true, predicted, count), the commonest first
    calibration: list[tuple[float, float, int]] = field(repr=False)  # (confidence, accuracy, count) by tenth
    # By image, and not in the JSON.
    images: Images = field(repr=False, compare=False)
    predicted: np.ndarray = field(repr=False, compare=False)
    confidence: np.ndarray = field(repr=False, compare=False)

    @property
    def which(self) -> str:
        return _WHICH[self.split]

    def headline(self) -> str:
        line = f"Accuracy {self.accuracy:.2%} on {self.count:,} {self.which}"
        if self.split == "train":
            return f"{line}. The model was trained on them, so this is not a test."
        return f"{line} (95% interval {self.interval[0]:.1%} to {self.interval[1]:.1%})"

    def to_dict(self) -> dict[str, Any]:
        summary = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        return summary | {"classes": [vars(score) for score in self.classes]}


def logits_of(engine: Engine, images: Images) -> Iterator[np.ndarray]:
    engine.expect(len(images))
    with progress("Evaluating", len(images)) as advance:
        for pixels in images.batches(engine.batch_size):
            yield engine(pixels)[0]
            advance(len(pixels))


def load_split(listing: Listing, split: str, card: Card) -> Dataset:
    """One split alone, as the model takes it."""
    only = replace(listing, parts={split: listing.parts[split]})
    return load(only, card.architecture.size, card.architecture.channels, card.value_range)


def held_out(engine: Engine, data: Any) -> tuple[Dataset, str]:
    """The images to evaluate on, as a dataset of one split labelled by the model's classes, and which they are."""
    listing, card = open_source(data), engine.card
    split = next(name for name in ("test", "val", "train") if name in listing.parts)
    dataset = load_split(_named_like(listing, card.classes), split, card)
    counts = dict(zip(dataset.classes, dataset.counts(split).tolist(), strict=True))
    strange = {name: count for name, count in counts.items() if count and name not in card.classes}
    if sum(strange.values()) == sum(counts.values()):
        raise InputError(f"The data's classes ({some(strange)}) are none of the model's ({some(card.classes)}).")
    if strange:
        log.warning(f"Left out {sum(strange.values()):,} images of classes that the model lacks: {some(strange)}")
    if dataset.skipped:
        log.warning(
            f"{len(dataset.skipped):,} file(s) skipped: {some((f'{p} ({why})' for p, why in dataset.skipped), 5)}"
        )
    dataset = dataset.with_classes(card.classes)
    if split != "train":
        return dataset, split
    images = dataset.splits["train"]
    trained, validated = (np.isin(images.fact("key"), engine.seen.get(name, [])) for name in ("train", "val"))
    # It is the run's own data if the run knew most of it, or if it has most of the run's validation images.
    own = (trained | validated).mean() >= 0.5 or 2 * validated.sum() >= len(engine.seen.get("val", []))
    if own and trained.any() and (validated & ~trained).any():
        return replace(dataset, splits={"val": images.take(validated & ~trained)}), "val"
    return replace(dataset, splits={"all": images}), "all"


def _named_like(listing: Listing, classes: Sequence[str]) -> Listing:
    """Where one side has only numbers for its classes and the other has names, the numbers count through the names."""
    if listing.numbered and set(listing.classes).isdisjoint(classes):
        if all(name.isdecimal() and int(name) < len(classes) for name in listing.classes):
            return replace(listing, classes=tuple(classes[int(name)] for name in listing.classes))
        if all(name.isdecimal() and int(name) < len(listing.classes) for name in classes):
            return replace(listing, classes=tuple(map(str, range(len(listing.classes)))))
    return listing


def evaluate(engine: Engine, dataset: Dataset, split: str) -> Evaluation:
    (images,) = dataset.splits.values()
    return score(logits_of(engine, images), images, split, dataset.classes, engine.seen)


def score(
    logits: Iterable[np.ndarray], images: Images, split: str, classes: Sequence[str], seen: dict[str, np.ndarray]
) -> Evaluation:
    labels, count = images.labels, len(images)
    predicted, confidence, loss, done = np.empty(count, int), np.empty(count), 0.0, 0
    for batch in map(log_softmax, logits):
        rows = slice(done, done := done + len(batch))
        predicted[rows], confidence[rows] = batch.argmax(1), np.exp(batch.max(1))
        loss -= batch[np.arange(len(batch)), labels[rows]].sum()
    right = predicted == labels
    present, claimed, hits = (
        np.bincount(v, minlength=len(classes)).tolist() for v in (labels, predicted, labels[right])
    )
    scores = [
        ClassScore(name, n, hit / m if m else None, hit / n if n else None, 2 * hit / (n + m) if n + m else None)
        for name, n, m, hit in zip(classes, present, claimed, hits, strict=True)
    ]
    pairs, times = np.unique(np.column_stack([labels, predicted])[~right], axis=0, return_counts=True)
    tenth = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    bins = [
        (float(confidence[m].mean()), float(right[m].mean()), int(m.sum())) for m in tenth == np.unique(tenth)[:, None]
    ]
    trained_on = int(np.isin(images.fact("key"), seen.get("train", [])).sum())
    if 0 < trained_on < count:
        log.warning(f"The model was trained on {trained_on:,} of these {count:,} images, which flatters its figures.")
    return Evaluation(
        accuracy=float(right.mean()),
        count=count,
        split="train" if trained_on == count else split,
        trained_on=trained_on,
        interval=wilson(int(right.sum()), count),
        balanced_accuracy=float(np.mean([s.recall for s in scores if s.recall is not None])),
        loss=float(loss / count),
        calibration_error=sum(abs(sure - correct) * n for sure, correct, n in bins) / count,
        classes=scores,
        confusions=[
            (classes[pairs[i, 0]], classes[pairs[i, 1]], int(times[i])) for i in np.argsort(-times, kind="stable")
        ],
        calibration=bins,
        images=images,
        predicted=predicted,
        confidence=confidence,
    )


def wilson(hits: int, count: int, z: float = 1.959964) -> tuple[float, float]:
    centre, spread = hits + z**2 / 2, z * math.sqrt(hits * (count - hits) / count + z**2 / 4)
    return max(0.0, (centre - spread) / (count + z**2)), min(1.0, (centre + spread) / (count + z**2))
