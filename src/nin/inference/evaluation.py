"""Choose the images to evaluate a model on, and run it on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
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
from nin.inference.scoring import Evaluation, score
from nin.inference.seen import were_trained_on
from nin.models.card import Card
from nin.tasks.background import means_nothing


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
    if dataset.is_multi_label != card.task.is_multi_label:
        needed = "--multi-label" if card.task.is_multi_label else "--single-label"
        raise InputError(
            f"The model's task is {card.task.describe(card.classes)}, so the data must be read with {needed}."
        )
    if card.task.is_multi_label:
        strange = {name: count for name, count in strange.items() if not means_nothing(name)}
    if strange and sum(strange.values()) == sum(counts.values()):
        raise InputError(f"The data's classes ({some(strange)}) are none of the model's ({some(card.classes)}).")
    if strange and card.task.is_multi_label:
        log.warning(f"These labels, which the model lacks, are ignored: {some(strange)}")
    elif strange:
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
