"""What a source holds, before any image is decoded. Every reader returns a `Listing`."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from natsort import natsorted

from nin.data import tags
from nin.data.reading import Reading

SPLITS = ("train", "val", "test")
_CHUNK_BYTES = 1 << 24


class File(NamedTuple):
    name: str  # as it is shown to the user
    stamp: str  # tells it from other files, and changes when its content does
    read: Callable[[], bytes]


class Skipped(NamedTuple):
    path: str
    reason: str


class Sample(NamedTuple):
    file: File
    label: str
    split: str = "train"
    group: str = ""
    fold: str = ""


class Stack(NamedTuple):
    """An array of images that is read a piece at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: Callable[[], Iterator[np.ndarray]]

    @classmethod
    def of(cls, array: np.ndarray) -> "Stack":
        step = chunk_rows(array.shape, array.dtype)
        return cls(array.shape, array.dtype, lambda: (array[i : i + step] for i in range(0, len(array), step)))


@dataclass
class Part:
    """One split: either files, or stacks of count x height x width x channels."""

    labels: np.ndarray  # a class for each image, or with several labels, a row of flags
    files: Sequence[File] = ()
    stacks: Sequence[Stack] = ()
    groups: Sequence[str] = ()  # "" for an image in no group
    folds: Sequence[str] = ()  # the split keeps each whole too, but they are not what an interval counts


@dataclass
class Listing:
    classes: tuple[str, ...]
    parts: dict[str, Part]
    name: str | None = None  # of the named set that this is a copy of
    numbered: bool = False  # labels were numbers in the source, so the classes' order has a meaning
    origin: str = ""  # the resolved path, or "" for arrays
    skipped: list[Skipped] = field(default_factory=list)
    reading: Reading = field(default_factory=Reading)
    notes: list[str] = field(default_factory=list)  # how it was read, a line for each decision

    @classmethod
    def of(cls, samples: Sequence[Sample], skipped: Iterable[Skipped] = (), multi_label: bool = False) -> "Listing":
        names = {
            label: [unicodedata.normalize("NFC", printable(tag)) for tag in tags.parted(label)]
            for label in {sample.label for sample in samples}
        }
        classes = tuple(natsorted(sorted({name for found in names.values() for name in found})))
        number = {name: i for i, name in enumerate(classes)}
        parts = {}
        for split in SPLITS:
            if chosen := [sample for sample in samples if sample.split == split]:
                numbers = [[number[name] for name in names[sample.label]] for sample in chosen]
                labels = as_flags(numbers, len(classes)) if multi_label else np.array([first for first, *_ in numbers])
                files, _, _, groups, folds = zip(*chosen, strict=True)
                parts[split] = Part(labels, files, groups=groups, folds=folds)
        return cls(classes, parts, skipped=list(skipped))


def as_flags(numbers: Sequence[Sequence[int]], classes: int) -> np.ndarray:
    flags = np.zeros((len(numbers), classes), bool)
    for row, present in zip(flags, numbers, strict=True):
        row[list(present)] = True
    return flags


def chunk_rows(shape: Sequence[int], dtype: np.dtype) -> int:
    return max(1, _CHUNK_BYTES // max(1, int(np.prod(shape[1:])) * dtype.itemsize))


def printable(name: str) -> str:
    """A file name with any bytes that are not UTF-8 written as escapes."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
