"""Find the image that a cell of a table names."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

from nin.data.listing import File
from nin.data.sources import words
from nin.data.sources.tree import Place, Tree, has_image_suffix

_FROM_ELSEWHERE = re.compile(r"/|~|\.\./|\w+:/")


class Finder:
    """`lookup` gives the file at a path from the data's root. `scan` lists all the pictures, which may take long."""

    def __init__(
        self,
        lookup: Callable[[str], File | None],
        scan: Callable[[], Tree],
        is_excluded: Callable[[Place], object],
    ) -> None:
        self._lookup, self._scan, self.is_excluded = lookup, scan, is_excluded
        self.files: Tree = {}  # all that have been found
        self.numbered: dict[str, Place] = {}  # by a list that gives each image a number for other lists to use

    def exactly(self, cell: str, folder: Place) -> list[Place]:
        """By its path from the table's folder."""
        path = posixpath.normpath(posixpath.join(*folder, cell.replace("\\", "/")))
        if not cell or (file := self._lookup(path)) is None:
            return []
        place = tuple(path.split("/"))
        self.files[place] = file
        return [place]

    def find(self, cell: str, folder: Place) -> list[Place]:
        """Every image that it could be: also by the end of its path, without its suffix, or under another root."""
        if cell in self.numbered:
            return [self.numbered[cell]]
        if found := self.exactly(cell, folder):
            return found
        path = _normal(cell.replace("\\", "/")).removeprefix("./")
        parts = path.split("/")
        for dropped in range(len(parts)):
            if dropped and parts[dropped - 1] in self._folder_names:
                break  # that folder is here and lacks the file, so a file of the same name elsewhere is another
            found = self._ending_in("/".join(parts[dropped:]))
            if dropped and dropped == len(parts) - 1 and not _FROM_ELSEWHERE.match(path):
                found = [place for place in found if place[:-1] == folder]
            if dropped and (split := words.split_named(parts[dropped - 1])):
                found = [place for place in found if _splits_above(place) <= {split}]
            if found:
                return [place for place in found if not self.is_excluded(place)] or found[:1]
        return []

    def _ending_in(self, ending: str) -> list[Place]:
        if found := self._by_ending.get(ending):
            return found
        if has_image_suffix(ending) or ending.endswith((".dcm", ".npy")):  # the files were converted since
            return self._by_ending.get(words.stem(ending), [])
        if ending.isdecimal():  # a spreadsheet dropped the zeros in front
            return self._by_number.get(ending, [])
        return []

    @cached_property
    def pictures(self) -> Tree:
        pictures = self._scan()
        self.files |= pictures
        return pictures

    @cached_property
    def _by_ending(self) -> dict[str, list[Place]]:
        index = defaultdict(list)
        for place in self.pictures:
            parts = _normal("/".join(place)).split("/")
            for start in range(len(parts)):
                ending = "/".join(parts[start:])
                index[ending].append(place)
                if "." in parts[-1]:
                    index[words.stem(ending)].append(place)
        return index

    @cached_property
    def _by_number(self) -> dict[str, list[Place]]:
        index = defaultdict(list)
        for place in self.pictures:
            if (name := words.stem(place[-1])).isdecimal():
                index[name.lstrip("0") or "0"].append(place)
        return index

    @cached_property
    def _folder_names(self) -> set[str]:
        return {_normal(name) for holder in {place[:-1] for place in self.pictures} for name in holder}


def narrowed(found: list[Place], folder: Place, row: Sequence[str], split: str | None) -> list[Place]:
    """Of several images with one name, those that the table's place, the row's other cells or its split point to."""
    cells = {_normal(cell) for cell in row}
    tests: list[Callable[[Place], bool]] = [
        lambda place: place[: len(folder)] == folder,
        lambda place: (split or "train") in _splits_above(place),
        lambda place: not cells.isdisjoint(map(_normal, place[:-1])),
        lambda place: cells.issuperset(map(_normal, place[-3:-1])),
    ]
    for test in tests:
        found = list(filter(test, found)) or found
    return found


def _splits_above(place: Place) -> set[str]:
    return {split for name in place[:-1] if (split := words.split_mentioned(name))}


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
