"""A listing with its images decoded."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from nin.data.clips import find_clips
from nin.data.images.copies import components, equal_pairs, find_pictures
from nin.data.images.decode import Size, measure, to_channels
from nin.data.images.store import Store, is_deep, misfits, stack_levels, store_files, store_stacks
from nin.data.images.tones import Tones, choose_tones
from nin.data.listing import Listing, Part, Skipped
from nin.data.reading import Reading
from nin.errors import ImageError, InputError
from nin.parallel import mapped_if_slow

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
    pictures: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # by row; copies share a number
    answers: np.ndarray | None = None  # a teacher's probabilities, to learn in place of the labels

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray) -> "Images":
        answers = None if self.answers is None else self.answers[index]
        return replace(
            self, rows=self.rows[index], places=self.places[index], labels=self.labels[index], answers=answers
        )

    def sample(self, count: int) -> "Images":
        """A key is a hash, so the first by key are a fair sample, and always the same one."""
        return self.take(np.argsort(self.fact("key"))[:count])

    def targets(self, index: np.ndarray) -> np.ndarray:
        return self.labels[index].astype(np.int64) if self.answers is None else self.answers[index]

    def pixels(self, index: np.ndarray | slice) -> np.ndarray:
        return to_channels(self.store.pixels[self.rows[index]], self.channels)

    def batches(self, size: int) -> Iterator[np.ndarray]:
        return (self.pixels(slice(start, start + size)) for start in range(0, len(self), size))

    def fact(self, name: str) -> np.ndarray:
        return self.store.facts[name][self.rows]

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim == 2

    def strata(self) -> np.ndarray:
        """One class for each image: its rarest label, or one past the last if it has none."""
        if not self.is_multi_label:
            return self.labels
        rarest = np.where(self.labels, self.labels.sum(0), len(self) + 1).argmin(1)
        return np.where(self.labels.any(1), rarest, self.labels.shape[1])

    def picture_numbers(self) -> np.ndarray:
        return self.pictures[self.rows]

    def kin(self, *names: Sequence[str]) -> np.ndarray:
        """A number for each image, shared by its copies and its group, and by whatever else `names` joins."""
        pairs = [equal_pairs(self.picture_numbers())]
        pairs += [self.named_alike(given) for given in (self.part.groups, *names)]
        return components(len(self), np.concatenate(pairs))

    def named_alike(self, names: Sequence[str]) -> np.ndarray:
        """Pairs of images with one name. `names` has an entry for each place of the part, and "" joins nothing."""
        if not any(names):
            return np.empty((0, 2), int)
        numbers = {"": 0}
        own = np.array([numbers.setdefault(name, len(numbers)) for name in names])[self.places]
        pairs = equal_pairs(own)
        return pairs[own[pairs[:, 0]] != 0]

    def name(self, i: int) -> str:
        place = self.places[i]
        return self.part.files[place].name if self.part.files else f"{self.split}[{place}]"


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    splits: dict[str, Images]
    size: Size
    channels: int
    tones: Tones
    skipped: list[Skipped]
    name: str | None
    numbered: bool
    origin: str
    reading: Reading
    notes: list[str]
    taught: Images | None = None  # the training images and the unlabelled ones, with a teacher's answers

    @property
    def to_learn(self) -> Images:
        return self.taught or self.splits["train"]

    def counts(self, split: str) -> np.ndarray:
        images = self.splits[split]
        return (
            images.labels.sum(0) if images.is_multi_label else np.bincount(images.labels, minlength=len(self.classes))
        )

    @property
    def is_multi_label(self) -> bool:
        return any(images.is_multi_label for images in self.splits.values())

    def with_classes(self, classes: Sequence[str]) -> "Dataset":
        """Labelled by another list of names. Images of classes that it lacks are left out, or only those labels."""
        if self.is_multi_label:
            columns = [self.classes.index(name) if name in self.classes else -1 for name in classes]
            padded = {split: np.pad(images.labels, ((0, 0), (0, 1))) for split, images in self.splits.items()}
            splits = {split: replace(images, labels=padded[split][:, columns]) for split, images in self.splits.items()}
            return replace(self, classes=tuple(classes), splits=splits)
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
    found = list(mapped_if_slow(size_of, sampled.tolist(), 4))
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
    tones: Tones | None = None,
    checked: Collection[str] = ("test",),
    rough: bool = False,
) -> Dataset:
    """Decode every split. Unless given, the channels and the tones come from images outside the test split.

    In the `checked` splits, an image that the tones would spoil is skipped. `rough` pixels are not for a model.
    """

    def stored(split: str, tones: Tones | None) -> Store:
        part = listing.parts[split]
        if part.files:
            return store_files(part.files, f"{listing.origin} {split}", size, tones, rough)
        return store_stacks(part.stacks, size, tones or Tones())

    deciding = [split for split in listing.parts if split != "test"] or ["test"]
    stores: dict[str, Store] = {}
    if tones is None and (stacks := listing.parts[deciding[0]].stacks):
        tones = choose_tones(stack_levels(stacks), np.empty(0)) if stacks[0].dtype == np.uint16 else Tones()
    elif tones is None:
        stores = {split: stored(split, None) for split in deciding}
        facts = np.concatenate([store.facts for store in stores.values()])
        tones = choose_tones(facts["levels"][is_deep(facts)], facts["ink"])
        if is_deep(facts).any() or facts["ink"].any():
            stores = {}
    stores |= {split: stored(split, tones) for split in listing.parts if split not in stores}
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
        images = Images(store, part, split, np.arange(len(places)), places, part.labels[places], channels)
        if split in checked and (spoilt := misfits(store, tones)):
            skipped += [Skipped(images.name(row), reason) for row, reason in spoilt.items()]
            images = images.take(np.delete(images.rows, list(spoilt)))
        if len(images):
            splits[split] = images
    if not splits:
        raise InputError(f"No image could be read. The last, {skipped[-1].path}: {skipped[-1].reason}.")
    return Dataset(
        classes=listing.classes,
        splits=splits,
        size=size,
        channels=channels,
        tones=tones,
        skipped=skipped,
        name=listing.name,
        numbered=listing.numbered,
        origin=listing.origin,
        reading=listing.reading,
        notes=listing.notes,
    )


def with_kin(dataset: Dataset) -> Dataset:
    """Find which images belong together: the copies of a picture, in any split, and the frames of a clip."""
    splits = list(dataset.splits.values())
    starts = np.cumsum([0, *map(len, splits)])

    def read(i: int) -> bytes:
        which = int(starts.searchsorted(i, "right")) - 1
        images = splits[which]
        return images.part.files[images.places[i - starts[which]]].read()

    facts = np.concatenate([images.store.facts[images.rows] for images in splits])
    numbers = find_pictures(facts, dataset.size, dataset.tones, read if splits[0].part.files else None)
    found, clips = {}, set[str]()
    for (name, images), start in zip(dataset.splits.items(), starts, strict=False):
        pictures = np.full(len(images.store.facts), -1)
        pictures[images.rows] = numbers[start : start + len(images)]
        found[name] = _with_clips(replace(images, pictures=pictures), dataset.reading)
        if found[name].part is not images.part:
            clips.update(filter(None, found[name].part.groups))
        if images.is_multi_label and images.part.files:
            found[name] = _one_of_each(found[name])
    notes = dataset.notes
    if clips:
        notes = [*notes, f"Groups: {len(clips):,} runs of numbered files that look like the frames of a clip"]
    return replace(dataset, splits=found, notes=notes)


def _one_of_each(images: Images) -> Images:
    """A picture that lies in several class folders is one image with all those labels."""
    _, first, picture = np.unique(images.picture_numbers(), return_index=True, return_inverse=True)
    merged = np.zeros((len(first), images.labels.shape[1]), bool)
    np.logical_or.at(merged, picture, images.labels)
    differs = np.zeros(len(first), bool)
    differs[picture[(merged[picture] != images.labels).any(1)]] = True
    kept = ~differs[picture] | (first[picture] == np.arange(len(images)))
    return replace(images, labels=merged[picture]).take(kept)


def _with_clips(images: Images, reading: Reading) -> Images:
    part = images.part
    if not part.files or any(part.groups) or reading.groups or reading.first_release:
        return images
    clips = find_clips([part.files[place].name for place in images.places], images.strata(), images.fact("sketch"))
    if not any(clips):
        return images
    groups = np.full(len(part.files), "", object)
    groups[images.places] = clips
    return replace(images, part=replace(part, groups=groups.tolist()))
