"""An account of a data set: what `nin inspect` prints, and the gist that `nin train` gives."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nin.data.dataset import Dataset, Images, load, typical_size, with_kin, working_size
from nin.data.images.decode import rough_is_quicker
from nin.data.images.tones import WHITE
from nin.data.listing import Skipped
from nin.data.reading import Reading
from nin.data.sources import open_source
from nin.data.splits import with_validation
from nin.errors import InputError, some

_NAMED = 6


@dataclass(frozen=True)
class Inspection:
    name: str | None
    classes: list[str]
    splits: dict[str, dict[str, int]]
    images: dict[str, int]  # in each split. With several labels on an image, the counts above do not add up to this
    sizes: dict[str, list[int]]  # height and width of the smallest, the median and the largest image
    channels: int
    value_range: tuple[float, float] | None
    backdrop: int  # the grey level behind transparency
    notes: list[str]  # how the data was read
    groups: dict[str, int]  # in each split that has any
    skipped: list[dict[str, str]]
    duplicates: list[list[str]]
    across_splits: list[list[str]]  # the duplicates that sit in two splits
    across_classes: list[list[str]]
    groups_across_splits: list[str]

    def headline(self) -> str:
        counts = ", ".join(f"{count:,} {split}".removesuffix(" all") for split, count in self.images.items())
        low, high = ("{}x{}".format(*self.sizes[key]) for key in ("smallest", "largest"))
        kind = {1: "grey", 3: "colour"}.get(self.channels, f"{self.channels}-channel")
        sizes = low if low == high else f"{low} to {high}"
        return f"{self.name or 'Data'}: {counts} images ({kind}, {sizes}) in {len(self.classes):,} classes"

    def account(self) -> list[str]:
        lines = list(self.notes)
        if len(self.groups) > 1:
            lines.append("Groups by split: " + ", ".join(f"{n:,} {split}" for split, n in self.groups.items()))
        if self.value_range:
            lines.append("Images of more than 8 bits run from {:g} (black) to {:g} (white)".format(*self.value_range))
        if self.backdrop != WHITE:
            lines.append(f"Transparency is {'grey' if self.backdrop else 'black'}, since some shapes on it are white")
        return lines

    def concerns(self) -> list[str]:
        found = []
        if self.skipped:
            found.append(describe_skipped([Skipped(**skipped) for skipped in self.skipped]))
        for groups, where in ((self.across_splits, "splits"), (self.across_classes, "classes")):
            if groups:
                found.append(f"{len(groups):,} picture(s) sit in two {where}, such as {' and '.join(groups[0][:3])}")
        if self.groups_across_splits:
            found.append(f"The source puts groups in two splits: {some(self.groups_across_splits)}")
        return found


def inspect(
    data: Any,
    val: float = 0.0,
    *,
    labels: str | None = None,
    groups: str | None = None,
    label_pattern: str | None = None,
    group_pattern: str | None = None,
    exclude: str | Iterable[str] | None = None,
    multi_label: bool | None = None,
) -> Inspection:
    """Read all of `data` and give an account of it. With `val`, as `train` would split it at that fraction."""
    if not 0 <= val < 1:
        raise InputError(f"--val is a fraction from 0 up to 1, not {val:g}.")
    reading = Reading.of(
        labels=labels,
        groups=groups,
        label_pattern=label_pattern,
        group_pattern=group_pattern,
        exclude=exclude,
        multi_label=multi_label,
    )
    listing = open_source(data, reading)
    typical = typical_size(listing)
    size = working_size(typical)
    has_jpegs = any(
        part.files[0].name.lower().endswith((".jpg", ".jpeg")) for part in listing.parts.values() if part.files
    )
    dataset = with_kin(load(listing, size, rough=has_jpegs and not val and rough_is_quicker(typical, size)))
    return inspect_dataset(with_validation(dataset, val) if val else dataset)


def inspect_dataset(dataset: Dataset) -> Inspection:
    splits = dataset.splits
    sizes = np.concatenate([images.fact("size") for images in splits.values()])
    by_area = sizes[np.argsort(sizes.astype(np.int64).prod(1), kind="stable")].tolist()
    copies = _copies(splits)
    names = [[splits[split].name(i) for split, i in group] for group in copies]
    groups = {
        split: {images.part.groups[i] for i in images.places} - {""}
        for split, images in splits.items()
        if any(images.part.groups)
    }
    splits_of_group = Counter(group for found in groups.values() for group in found)
    return Inspection(
        name=dataset.name,
        classes=list(dataset.classes),
        splits={
            split: {name: n for name, n in zip(dataset.classes, dataset.counts(split).tolist(), strict=True) if n}
            for split in splits
        },
        images={split: len(images) for split, images in splits.items()},
        sizes={"smallest": by_area[0], "median": by_area[len(by_area) // 2], "largest": by_area[-1]},
        channels=dataset.channels,
        value_range=dataset.tones.value_range,
        backdrop=dataset.tones.backdrop,
        notes=dataset.notes,
        groups={split: len(found) for split, found in groups.items()},
        skipped=[skipped._asdict() for skipped in dataset.skipped],
        duplicates=names,
        across_splits=[n for n, group in zip(names, copies, strict=True) if len({split for split, _ in group}) > 1],
        across_classes=[
            n
            for n, group in zip(names, copies, strict=True)
            if len({splits[s].labels[i].tobytes() for s, i in group}) > 1
        ],
        groups_across_splits=sorted(group for group, count in splits_of_group.items() if count > 1),
    )


def _copies(splits: dict[str, Images]) -> list[list[tuple[str, int]]]:
    """Each picture that occurs more than once, as the split and the index of every copy."""
    numbers = {split: images.picture_numbers() for split, images in splits.items()}
    counts = np.bincount(np.concatenate(list(numbers.values())))
    copies = defaultdict(list)
    for split, pictures in numbers.items():
        for i in np.flatnonzero(counts[pictures] > 1).tolist():
            copies[pictures[i]].append((split, i))
    return list(copies.values())


def describe_skipped(skipped: Sequence[Skipped]) -> str:
    """A few files by name. Of many, one for each reason, so that a broken file shows among thousands of masks."""
    if len(skipped) <= _NAMED:
        return f"{len(skipped)} file(s) skipped: {some(f'{path} ({reason})' for path, reason in skipped)}"
    by_reason = defaultdict(list)
    for one in skipped:
        by_reason[re.sub(r"\d+", "", one.reason)].append(one)
    kinds = (f"{len(alike):,} like {alike[0].path} ({alike[0].reason})" for alike in by_reason.values())
    return f"{len(skipped):,} file(s) skipped: {some(kinds)}"
