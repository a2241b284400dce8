"""A listing with its images decoded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from nin.data.images.decode import Size, measure, to_channels
from nin.data.images.depth import ValueRange, set_range
from nin.data.images.store import AnyRange, Store, stack_range, store_files, store_stacks
from nin.data.listing import Listing, Part, Skipped
from nin.errors import ImageError, InputError
from nin.parallel import mapped

_LARGEST_ASPECT = 8
_MEASURED = 64  # files whose headers give the typical size


@dataclass(frozen=True)
class Images:
    """Some rows of a store, with their labels."""

    store: Store
    part: Part
    split: str  # of the source
    rows: np.ndarray  # in the store
    places: np.ndarray  # in the part
    labels: np.ndarray
    channels: int

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray) -> "Images":
        return replace(self, rows=self.rows[index], places=self.places[index], labels=self.labels[index])

    def pixels(self, index: np.ndarray | slice) -> np.ndarray:
        return to_channels(self.store.pixels[self.rows[index]], self.channels)

    def batches(self, size: int) -> Iterator[np.ndarray]:
        return (self.pixels(slice(start, start + size)) for start in range(0, len(self), size))

    def fact(self, name: str) -> np.ndarray:
        return self.store.facts[name][self.rows]

    def name(self, i: int) -> str:
        place = self.places[i]
        return self.part.files[place].name if self.part.files else f"{self.split}[{place}]"


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    splits: dict[str, Images]
    size: Size
    channels: int
    value_range: ValueRange | None
    skipped: list[Skipped]
    name: str | None
    numbered: bool
    origin: str

    def counts(self, split: str) -> np.ndarray:
        return np.bincount(self.splits[split].labels, minlength=len(self.classes))

    def with_classes(self, classes: Sequence[str]) -> "Dataset":
        """Labelled by another list of names. Images of classes that it lacks are left out."""
        number = {name: i for i, name in enumerate(classes)}
        mapping = np.array([number.get(name, -1) for name in self.classes])
        splits = {split: replace(images, labels=mapping[images.labels]) for split, images in self.splits.items()}
        splits = {split: images.take(images.labels >= 0) for split, images in splits.items()}
        return replace(self, classes=tuple(classes), splits={s: images for s, images in splits.items() if len(images)})

    def fingerprint(self) -> str:
        """Changes with the images, their order and their labels, but not with where they are kept."""
        digest = xxhash.xxh3_64(repr(self.classes).encode())
        for split in ("train", "val"):
            if images := self.splits.get(split):
                digest.update(images.fact("key").tobytes() + images.labels.astype(np.int64).tobytes())
        return digest.hexdigest()


def typical_size(listing: Listing) -> Size:
    """The median height and width of the training images."""
    part = listing.parts.get("train") or next(iter(listing.parts.values()))
    if part.stacks:
        return part.stacks[0].shape[1], part.stacks[0].shape[2]

    def size_of(i: int) -> Size | str:
        try:
            return measure(part.files[i].read())
        except ImageError as error:
            return str(error)

    sampled = np.unique(np.linspace(0, len(part.files) - 1, _MEASURED).astype(int))
    found = list(mapped(size_of, sampled.tolist()))
    sizes = [size for size in found if not isinstance(size, str)]
    if not sizes:
        raise InputError(f"No image could be read. The first, {part.files[0].name}: {found[0]}.")
    height, width = np.median(sizes, 0).round().astype(int).tolist()
    return height, width


def working_size(typical: Size, least: int = 1, most: int | None = None, multiple: int = 8) -> Size:
    """A size of the images' own shape, with as many pixels as a square of a side from `least` to `most`."""
    side = math.sqrt(typical[0] * typical[1])
    most = most or (96 if side >= 150 else 64)  # large pictures tend to have fine detail that tells classes apart
    if least <= side <= most:
        return typical
    side = min(max(side, least), most)
    aspect = math.sqrt(np.clip(typical[1] / typical[0], 1 / _LARGEST_ASPECT, _LARGEST_ASPECT))
    height, width = (multiple * max(1, round(length / multiple)) for length in (side / aspect, side * aspect))
    return height, width


def load(
    listing: Listing,
    size: Size,
    channels: int | None = None,
    value_range: ValueRange | type[AnyRange] | None = AnyRange,
) -> Dataset:
    """Decode every split. Unless given, the channels and value range come from images outside the test split."""

    def stored(split: str, value_range: ValueRange | type[AnyRange] | None) -> Store:
        part = listing.parts[split]
        if part.files:
            return store_files(part.files, f"{listing.origin} {split}", size, value_range)
        assert not isinstance(value_range, type)
        return store_stacks(part.stacks, size, value_range)

    deciding = [split for split in listing.parts if split != "test"] or ["test"]
    stores: dict[str, Store] = {}
    if isinstance(value_range, type):
        if listing.parts[deciding[0]].stacks:
            value_range = stack_range(listing.parts[deciding[0]].stacks)
        else:
            stores = {split: stored(split, AnyRange) for split in deciding}
            extremes = np.concatenate([store.facts["extremes"] for store in stores.values()])
            deep = extremes[~np.isnan(extremes[:, 0])]
            value_range = set_range((float(deep.min()), float(deep.max()))) if len(deep) else None
            stores = {} if len(deep) else stores
    stores |= {split: stored(split, value_range) for split in listing.parts if split not in stores}
    if channels is None:
        in_colour = any(stores[split].facts["colour"].any() for split in deciding)
        channels = stores[deciding[0]].pixels.shape[3] if in_colour else 1

    splits, skipped = {}, list(listing.skipped)
    for split, part in listing.parts.items():
        store = stores[split]
        if store.pixels.shape[3] != channels and {store.pixels.shape[3], channels} != {1, 3}:
            raise InputError(f"The {split} images have {store.pixels.shape[3]} channels, and {channels} are needed.")
        skipped += [Skipped(part.files[i].name, reason) for i, reason in store.failures.items()]
        places = np.delete(np.arange(len(part.labels)), list(store.failures))
        if len(places):
            splits[split] = Images(store, part, split, np.arange(len(places)), places, part.labels[places], channels)
    if not splits:
        raise InputError(f"No image could be read. The last, {skipped[-1].path}: {skipped[-1].reason}.")
    return Dataset(
        listing.classes, splits, size, channels, value_range, skipped, listing.name, listing.numbered, listing.origin
    )
