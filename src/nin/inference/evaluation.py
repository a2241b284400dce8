"""Accuracy and its companions, on images that the model was not trained on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from nin.console import log, progress
from nin.data.dataset import Dataset, Images, load, with_kin
from nin.data.inspection import describe_skipped
from nin.data.listing import Listing
from nin.data.reading import Reading
from nin.data.sources import open_source
from nin.errors import InputError, some
from nin.inference.engine import Engine
from nin.inference.seen import were_trained_on
from nin.models.card import Card
from nin.tasks.metrics import wilson
from nin.tasks.task import Task

_BINS = 10
_WHICH = {
    "test": "test images",
    "val": "validation images",
    "new": "images that it was not trained on",
    "all": "images (all of them)",
    "train": "training images",
}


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
    groups: int  # how many independent things they show: groups, or else pictures without their copies
    split: str  # "test", "val", "new", "all", or "train" if the model was trained on every one of the images
    trained_on: int  # how many of the images it was trained on
    interval: tuple[float, float]  # Wilson's, at 95%, with the groups as the sample
    balanced_accuracy: float  # the mean recall of the classes present
    loss: float
    calibration_error: float
    classes: list[ClassScore] = field(repr=False)
    confusions: list[tuple[str, str, int]] = field(repr=False)  # (true, predicted, count), the commonest first
    calibration: list[tuple[float, float, int]] = field(repr=False)  # (confidence, accuracy, count) by tenth
    # By image, and not in the JSON.
    dataset: Dataset = field(repr=False, compare=False)  # that they are a split of
    images: Images = field(repr=False, compare=False)
    predicted: np.ndarray = field(repr=False, compare=False)
    confidence: np.ndarray = field(repr=False, compare=False)

    @property
    def which(self) -> str:
        return _WHICH[self.split]

    def headline(self) -> str:
        line = f"Accuracy {self.accuracy:.2%} on {self.count:,} {self.which}"
        if self.groups < self.count:
            line += f" in {self.groups:,} groups" if self.groups > 1 else " in one group"
        if self.split == "train":
            return f"{line}. The model was trained on them, so this is not a test."
        return f"{line} (95% interval {self.interval[0]:.1%} to {self.interval[1]:.1%})"

    def to_dict(self) -> dict[str, Any]:
        summary = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        return summary | {"classes": [vars(score) for score in self.classes]}


class HeldOut(NamedTuple):
    """The images to evaluate on."""

    dataset: Dataset  # of one split, labelled by the model's classes
    split: str  # as `Evaluation` has it
    trained_on: int


def logits_of(engine: Engine, images: Images) -> Iterator[np.ndarray]:
    engine.expect(len(images))
    with progress("Evaluating", len(images)) as advance:
        for pixels in images.batches(engine.batch_size):
            yield engine(pixels)[0]
            advance(len(pixels))


def load_split(listing: Listing, split: str, card: Card) -> Dataset:
    """One split alone, as the model takes it."""
    only = replace(listing, parts={split: listing.parts[split]})
    return load(only, card.architecture.size, card.architecture.channels, card.tones, checked=[split])


def open_for(card: Card, data: Any, reading: Reading) -> Listing:
    """Read the data as the model's own was read. Other data may lack those columns, or follow no such pattern."""
    stored = card.reading
    ungrouped = stored.replace(groups=None, group_pattern=None)
    unlabelled = {"labels": None, "label_pattern": None}
    attempts = (stored, ungrouped, stored.replace(**unlabelled), ungrouped.replace(**unlabelled))
    outcomes: list[Listing | InputError] = []
    for attempt in dict.fromkeys(reading.over(options) for options in attempts):
        try:
            listing = _named_like(open_source(data, attempt, card.classes), card.classes)
        except InputError as error:
            outcomes.append(error)
            continue
        if not set(listing.classes).isdisjoint(card.classes):
            return listing
        outcomes.append(listing)
    if isinstance(outcomes[-1], InputError):
        raise outcomes[-1]
    return outcomes[-1]


def held_out(engine: Engine, listing: Listing, sketches: np.ndarray) -> HeldOut:
    card = engine.card
    split: str = next(name for name in ("test", "val", "train") if name in listing.parts)
    dataset = load_split(listing, split, card)
    counts = dict(zip(dataset.classes, dataset.counts(split).tolist(), strict=True))
    strange = {name: count for name, count in counts.items() if count and name not in card.classes}
    if sum(strange.values()) == sum(counts.values()):
        raise InputError(f"The data's classes ({some(strange)}) are none of the model's ({some(card.classes)}).")
    if strange:
        log.warning(f"Left out {sum(strange.values()):,} images of classes that the model lacks: {some(strange)}")
    if dataset.skipped:
        log.warning(describe_skipped(dataset.skipped))
    dataset = with_kin(dataset.with_classes(card.classes))
    images = dataset.splits[split]
    trained = were_trained_on(images, engine.seen, sketches)
    if split != "train":
        return HeldOut(dataset, split, int(trained.sum()))
    validated = np.isin(images.fact("key"), engine.seen.get("val", []))
    kin = images.kin()
    fair = ~trained & (validated | ~np.isin(kin, kin[trained]))
    if not (trained.any() and fair.any() and _is_own_data(trained, validated, engine.seen)):
        return HeldOut(replace(dataset, splits={"all": images}), "all", int(trained.sum()))
    new, relatives = int((fair & ~validated).sum()), int((~fair & ~trained).sum())
    if new or relatives:
        log.info(
            f"Of {len(images):,} images, {trained.sum():,} are training images or copies of them, and {relatives:,} "
            f"more share a group with one. That leaves {fair.sum() - new:,} validation images and {new:,} new ones."
        )
    split = "new" if new else "val"
    return HeldOut(replace(dataset, splits={split: images.take(fair)}), split, 0)


def _is_own_data(trained: np.ndarray, validated: np.ndarray, seen: dict[str, np.ndarray]) -> bool:
    """Whether the run knew most of these images, or these are most of those that it knew in one of its splits."""
    if (trained | validated).mean() >= 0.5:
        return True
    return any(
        2 * met.sum() >= len(seen[name]) for name, met in (("train", trained), ("val", validated)) if name in seen
    )


def _named_like(listing: Listing, classes: Sequence[str]) -> Listing:
    """Where one side has only numbers for its classes and the other has names, the numbers count through the names."""
    if listing.numbered and set(listing.classes).isdisjoint(classes):
        if all(name.isdecimal() and int(name) < len(classes) for name in listing.classes):
            return replace(listing, classes=tuple(classes[int(name)] for name in listing.classes))
        if all(name.isdecimal() and int(name) < len(listing.classes) for name in classes):
            return replace(listing, classes=tuple(map(str, range(len(listing.classes)))))
    return listing


def evaluate(engine: Engine, chosen: HeldOut) -> Evaluation:
    (images,) = chosen.dataset.splits.values()
    return score(logits_of(engine, images), images, chosen.split, chosen.dataset, engine.card.task, chosen.trained_on)


def score(
    logits: Iterable[np.ndarray], images: Images, split: str, dataset: Dataset, task: Task, trained_on: int = 0
) -> Evaluation:
    classes = dataset.classes
    labels, count = images.labels, len(images)
    predicted, confidence, loss, done = np.empty(count, int), np.empty(count), 0.0, 0
    for batch in logits:
        rows = slice(done, done := done + len(batch))
        probabilities = task.probabilities(batch)
        predicted[rows], confidence[rows] = task.decide(probabilities), probabilities.max(1)
        loss += task.losses(batch, labels[rows]).sum()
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
    sizes = np.unique(images.kin(), return_counts=True)[1]
    independent = count**2 / int((sizes**2).sum())  # Kish's: the number of groups, or fewer if their sizes differ
    if 0 < trained_on < count:
        log.warning(
            f"The model was trained on {trained_on:,} of these {count:,} images, or on copies, which flatters it."
        )
    return Evaluation(
        accuracy=float(right.mean()),
        count=count,
        groups=len(sizes),
        split="train" if trained_on == count else split,
        trained_on=trained_on,
        interval=wilson(independent * float(right.mean()), independent),
        balanced_accuracy=float(np.mean([s.recall for s in scores if s.recall is not None])),
        loss=float(loss / count),
        calibration_error=sum(abs(sure - correct) * n for sure, correct, n in bins) / count,
        classes=scores,
        confusions=[
            (classes[pairs[i, 0]], classes[pairs[i, 1]], int(times[i])) for i in np.argsort(-times, kind="stable")
        ],
        calibration=bins,
        dataset=dataset,
        images=images,
        predicted=predicted,
        confidence=confidence,
    )
