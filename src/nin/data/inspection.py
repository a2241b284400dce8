"""An account of a data set: what `nin inspect` prints, and the gist that `nin train` gives."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from nin.data.dataset import Dataset, load, typical_size, working_size
from nin.data.images.copies import find_copies
from nin.data.sources import open_source
from nin.data.splits import with_validation
from nin.errors import InputError, some


@dataclass(frozen=True)
class Inspection:
    name: str | None
    classes: list[str]
    splits: dict[str, dict[str, int]]
    sizes: dict[str, list[int]]  # height and width of the smallest, the median and the largest image
    channels: int
    value_range: tuple[float, float] | None
    skipped: list[dict[str, str]]
    duplicates: list[list[str]]
    across_splits: list[list[str]]  # the duplicates that sit in two splits
    across_classes: list[list[str]]
    groups_across_splits: list[str]

    def headline(self) -> str:
        counts = ", ".join(
            f"{sum(counts.values()):,} {split}".removesuffix(" all") for split, counts in self.splits.items()
        )
        low, high = ("{}x{}".format(*self.sizes[key]) for key in ("smallest", "largest"))
        kind = {1: "grey", 3: "colour"}.get(self.channels, f"{self.channels}-channel")
        sizes = low if low == high else f"{low} to {high}"
        return f"{self.name or 'Data'}: {counts} images ({kind}, {sizes}) in {len(self.classes):,} classes"

    def concerns(self) -> list[str]:
        found = []
        if self.skipped:
            examples = some((f"{s['path']} ({s['reason']})" for s in self.skipped), 5)
            found.append(f"{len(self.skipped):,} file(s) skipped: {examples}")
        for groups, where in ((self.across_splits, "splits"), (self.across_classes, "classes")):
            if groups:
                found.append(f"{len(groups):,} picture(s) sit in two {where}, such as {' and '.join(groups[0][:3])}")
        if self.groups_across_splits:
            found.append(f"The source puts groups in two splits: {some(self.groups_across_splits)}")
        return found


def inspect(data: Any, val: float = 0.0) -> Inspection:
    """Read all of `data` and give an account of it. With `val`, as `train` would split it at that fraction."""
    if not 0 <= val < 1:
        raise InputError(f"--val is a fraction from 0 up to 1, not {val:g}.")
    listing = open_source(data)
    dataset = load(listing, working_size(typical_size(listing)))
    return inspect_dataset(with_validation(dataset, val) if val else dataset)


def inspect_dataset(dataset: Dataset) -> Inspection:
    splits = dataset.splits
    sizes = np.concatenate([images.fact("size") for images in splits.values()])
    by_area = sizes[np.argsort(sizes.astype(np.int64).prod(1), kind="stable")].tolist()
    copies = find_copies(splits)
    names = [[splits[split].name(i) for split, i in group] for group in copies]
    groups = Counter(
        group
        for images in splits.values()
        if images.part.groups
        for group in {images.part.groups[i] for i in images.places}
    )
    return Inspection(
        name=dataset.name,
        classes=list(dataset.classes),
        splits={
            split: {name: n for name, n in zip(dataset.classes, dataset.counts(split).tolist(), strict=True) if n}
            for split in splits
        },
        sizes={"smallest": by_area[0], "median": by_area[len(by_area) // 2], "largest": by_area[-1]},
        channels=dataset.channels,
        value_range=dataset.value_range,
        skipped=[skipped._asdict() for skipped in dataset.skipped],
        duplicates=names,
        across_splits=[n for n, group in zip(names, copies, strict=True) if len({split for split, _ in group}) > 1],
        across_classes=[
            n for n, group in zip(names, copies, strict=True) if len({splits[s].labels[i] for s, i in group}) > 1
        ],
        groups_across_splits=sorted(group for group, count in groups.items() if group and count > 1),
    )
