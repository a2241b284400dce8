"""Distillation: a trained model answers once for the training images and any unlabelled ones, and a NIN learns that."""

import copy
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
import xxhash
from filelock import FileLock

from nin.console import log, progress
from nin.data.dataset import Dataset, Images, load, with_kin
from nin.data.images.decode import Source
from nin.data.images.store import Store, gathered
from nin.data.inspection import describe_skipped
from nin.data.listing import Listing, Part
from nin.data.sources.unlabelled import open_unlabelled
from nin.devices import has_bf16
from nin.errors import ImageError, InputError, some
from nin.files import cache_folder, write_whole
from nin.formats import locate
from nin.inference import classifier
from nin.inference.classifier import Classifier
from nin.inference.prediction import Failure
from nin.inference.torch_engine import TorchEngine
from nin.models.backbone import AttendingBackbone
from nin.training.plan import FEWEST_PATCHES, cell_budget

_AT_ONCE = 1024
_BUDGETS = 3  # times the cells that a frozen backbone is given for training
_MIRRORED = 200  # images on which the teacher is asked whether a mirror changes anything
_MIRROR_AGREES, _MIRROR_AGREES_IN_A_CLASS = 0.85, 0.5


@dataclass(frozen=True)
class Lesson:
    images: Images  # the labelled ones and the others, with what the student is to answer
    fingerprint: str
    newest: Images  # the unlabelled ones if there are any, on which the teacher is tried in a mirror


class Teacher:
    def __init__(self, model: str | os.PathLike, unlabelled: Any, device: torch.device) -> None:
        self.path = locate(model)
        self.classifier = classifier.load(self.path, None if self.path.suffix.lower() == ".onnx" else str(device))
        self._unlabelled = None if unlabelled is None else open_unlabelled(unlabelled)
        self._device = device

    def lesson(self, dataset: Dataset) -> Lesson:
        """A labelled image is taught half by its label. The teacher may never have seen it."""
        self._check_task(dataset)
        labelled = dataset.splits["train"]
        labels = labelled.labels if dataset.is_multi_label else np.eye(len(dataset.classes))[labelled.labels]
        parts = [replace(labelled, answers=(labels + self._probabilities(labelled, dataset)).astype(np.float32) / 2)]
        if self._unlabelled:
            others = _new_images(self._unlabelled, dataset)
            parts.append(replace(others, answers=self._probabilities(others, dataset)))
        images = _joined(parts)
        fingerprint = xxhash.xxh3_64_hexdigest(self._fingerprint + images.fact("key").tobytes())
        return Lesson(images, fingerprint, parts[-1])

    def _check_task(self, dataset: Dataset) -> None:
        card = self.classifier.card
        if card.task.is_multi_label != dataset.is_multi_label:
            needed = "--multi-label" if card.task.is_multi_label else "--single-label"
            raise InputError(f"The teacher's task is {card.task.describe(card.classes)}. Read the data with {needed}.")
        if set(card.classes) != set(dataset.classes):
            raise InputError(
                f"The teacher's classes ({some(card.classes)}) must be those of the data ({some(dataset.classes)})."
            )

    @cached_property
    def _fingerprint(self) -> bytes:
        return xxhash.xxh3_128_digest(self.path.read_bytes())

    def _quick(self, count: int) -> Classifier:
        """The teacher as it answers for so many images: in bfloat16 if it can, and in fewer patches if it must."""
        engine = self.classifier.engine
        if not isinstance(engine, TorchEngine):
            return self.classifier
        model = copy.deepcopy(engine.model)
        if isinstance(backbone := getattr(model.network.body, "backbone", None), AttendingBackbone):
            backbone.coarsen(max(_BUDGETS * cell_budget(self._device) / count, FEWEST_PATCHES**2))
        return Classifier(TorchEngine(model, self._device, bf16=has_bf16(self._device)))

    def _probabilities(self, images: Images, dataset: Dataset) -> np.ndarray:
        """In the order of the data's classes."""
        columns = [self.classifier.classes.index(name) for name in dataset.classes]
        probabilities = self.classifier.card.task.probabilities(self.logits(images))
        return probabilities[:, columns].astype(np.float32)

    def logits(self, images: Images) -> np.ndarray:
        """They are kept in the cache, for a run that resumes, for the other ranks, and for the next student."""
        name = xxhash.xxh3_128_hexdigest(self._fingerprint + images.fact("key").tobytes())
        path = cache_folder("answers") / f"{name}.npy"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                np.save(buffer := io.BytesIO(), self._ask(images))
                write_whole(path, buffer.getvalue())
            return np.load(path)

    def _ask(self, images: Images) -> np.ndarray:
        logits = np.empty((len(images), len(self.classifier.classes)), np.float32)
        order = np.argsort(images.places)
        quick = self._quick(len(images))
        quick.engine.expect(len(images))
        with progress("Asking the teacher", len(images)) as advance:
            for i, answer in zip(order, quick.stream(_originals(images.take(order))), strict=True):
                if isinstance(answer, Failure):
                    raise ImageError(f"The teacher cannot read {images.name(i)}: {answer.error}.")
                logits[i] = answer.logits
                advance(1)
        return logits

    def allows_mirrors(self, images: Images) -> bool:
        """Whether the teacher answers alike in a mirror, in every class."""
        sample = images.sample(_MIRRORED).pixels(slice(None))
        quick = self._quick(len(images))
        before, after = (
            np.array([p.label for p in quick.predict(list(pixels))]) for pixels in (sample, sample[:, :, ::-1])
        )
        same = before == after
        by_class = [same[before == label].mean() for label in np.unique(before) if (before == label).sum() >= 4]
        return bool(same.mean() >= _MIRROR_AGREES and min(by_class, default=1) >= _MIRROR_AGREES_IN_A_CLASS)


def _originals(images: Images) -> Iterator[Source]:
    """The teacher may want more pixels than the student's store has. `images` are in the order of their part."""
    if images.part.files:
        yield from (images.part.files[place].read() for place in images.places)
        return
    wanted = set(images.places.tolist())
    arrays = chain.from_iterable(chunk for stack in images.part.stacks for chunk in stack.chunks())
    yield from (array for place, array in enumerate(arrays) if place in wanted)


def _new_images(unlabelled: Listing, dataset: Dataset) -> Images:
    """The unlabelled images, less the copies of labelled ones: a validation or test image must stay unseen."""
    loaded = load(unlabelled, dataset.size, dataset.channels, dataset.tones, checked=["train"])
    if loaded.skipped:
        log.warning(describe_skipped(loaded.skipped))
    images = loaded.splits["train"]
    looks = _looks(images)
    copies = {split: np.isin(looks, _looks(own)) for split, own in dataset.splits.items()}
    if images.part.files and dataset.splits["train"].part.files:
        together = with_kin(replace(dataset, splits=dataset.splits | {"unlabelled": images})).splits
        for split in copies:
            copies[split] |= np.isin(together["unlabelled"].picture_numbers(), together[split].picture_numbers())
    is_copy = np.any(list(copies.values()), 0)
    if is_copy.all():
        raise InputError("Every unlabelled image is a copy of a labelled one. Pass other images, or leave them out.")
    counts = ", ".join(f"{found.sum():,} of {split}" for split, found in copies.items() if found.any())
    log.info(f"Unlabelled: {(~is_copy).sum():,} images" + (f", having left out copies: {counts}" if counts else ""))
    return images.take(~is_copy)


def _looks(images: Images) -> np.ndarray:
    """Hashes of the pixels that the student would see, which compare a file with an array."""
    pixels = chain.from_iterable(map(np.ascontiguousarray, images.batches(_AT_ONCE)))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, pixels), np.uint64, len(images))


def _joined(parts: list[Images]) -> Images:
    """One store for them all. Its labels are the likeliest answers, and serve only to balance the classes."""
    first, count = parts[0], sum(map(len, parts))
    batches = chain.from_iterable(images.batches(_AT_ONCE) for images in parts)
    pixels = gathered(batches, (count, *first.pixels(slice(1)).shape[1:]))
    store = Store(pixels, np.concatenate([images.store.facts[images.rows] for images in parts]), {})
    answers = np.concatenate([images.answers for images in parts])
    labels = answers >= 0.5 if first.is_multi_label else answers.argmax(1)
    rows = np.arange(count)
    return Images(store, Part(labels), "train", rows, rows, labels, first.channels, answers=answers)
