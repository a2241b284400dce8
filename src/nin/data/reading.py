"""The user's word on how to read the data. A run and its model keep it, so that later commands read alike."""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import translate
from functools import cache
from typing import Any, Self

from nin.errors import InputError
from nin.records import Record

NO_GROUPS = "none"


class Reading(Record, frozen=True, kw_only=True, omit_defaults=True):
    labels: str | None = None  # a column
    groups: str | None = None  # a column, or NO_GROUPS
    label_pattern: str | None = None
    group_pattern: str | None = None
    exclude: tuple[str, ...] = ()
    multi_label: bool | None = None  # False: a cell is one label, even if it looks like a list
    first_release: bool = False  # as 0.1.0 read it, for the runs that it began

    @classmethod
    def of(cls, exclude: str | Iterable[str] | None = None, **options: Any) -> Self:
        """From the options of a command, or the same keywords."""
        if isinstance(exclude, (str, os.PathLike)):
            exclude = [exclude]
        reading = cls.parse({"exclude": [os.fspath(glob) for glob in exclude or ()], **options}, "options")
        _check_pattern("label", reading.label_pattern, reading.labels)
        _check_pattern("group", reading.group_pattern, reading.groups)
        return reading

    def over(self, stored: "Reading") -> "Reading":
        """These options, with the stored ones wherever these are silent."""
        merged = stored
        if self.labels or self.label_pattern:
            merged = merged.replace(labels=self.labels, label_pattern=self.label_pattern)
        if self.groups or self.group_pattern:
            merged = merged.replace(groups=self.groups, group_pattern=self.group_pattern)
        if self.exclude:
            merged = merged.replace(exclude=self.exclude)
        if self.multi_label is not None:
            merged = merged.replace(multi_label=self.multi_label)
        return merged

    def arguments(self) -> Iterator[str]:
        """As they are written in a command."""
        for name in ("labels", "groups", "label_pattern", "group_pattern"):
            if value := getattr(self, name):
                yield from (f"--{name.replace('_', '-')}", value)
        for glob in self.exclude:
            yield from ("--exclude", glob)
        if self.multi_label is not None:
            yield "--multi-label" if self.multi_label else "--single-label"

    def excluding(self, place: tuple[str, ...]) -> str | None:
        """The first glob that matches a file or a folder above it, by its path below the data or by its name."""
        for glob in self.exclude:
            matches = _compiled(glob).match
            for depth, name in enumerate(place, 1):
                if matches(name) or matches("/".join(place[:depth])):
                    return glob
        return None


def with_labels(data: Any, labels: Any) -> tuple[Any, str | None]:
    """In Python, `labels` is either a column's name or the labels of an array. Returns the data and the column."""
    if labels is None or isinstance(labels, str):
        return data, labels
    return (data, labels), None


@cache
def _compiled(glob: str) -> re.Pattern[str]:
    return re.compile(translate(glob.replace("\\", "/").removeprefix("./").rstrip("/")))


def _check_pattern(kind: str, pattern: str | None, column: str | None) -> None:
    if pattern is None:
        return
    if column:
        raise InputError(f"--{kind}s and --{kind}-pattern each give the {kind}s. Give only one.")
    try:
        brackets = re.compile(pattern).groups
    except re.error as error:
        raise InputError(f"--{kind}-pattern is not a regular expression: {error}.") from None
    if brackets != 1:
        raise InputError(
            f"--{kind}-pattern needs one pair of brackets, around the {kind}, and has {brackets}. "
            "Write any other pair as (?:...)."
        )
