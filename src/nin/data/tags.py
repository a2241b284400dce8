"""Several labels on one image. While the sources are weighed, they travel as one string."""

import re
from collections.abc import Collection, Iterable

_BETWEEN = "\x1f"  # no name holds it
NOTHING = _BETWEEN


def joined(tags: Iterable[str]) -> str:
    return _BETWEEN.join(sorted(set(tags))) or NOTHING


def parted(label: str) -> list[str]:
    return [tag for tag in label.split(_BETWEEN) if tag]


def split_cells(cells: Collection[str], whole: bool = False) -> dict[str, list[str]]:
    """The tags in each of a column's cells. Bars, semicolons or commas part them, or if no cell has those, spaces.

    `whole` says that a cell is known to have been a list, so that its spaces belong to the names.
    """
    has_marks = whole or any(re.search(r"[|;,]|^\[", cell) for cell in cells)
    found = {}
    for cell in cells:
        is_literal = cell.startswith("[") and cell.endswith("]")  # as pandas writes a list
        items = re.split("[|;,]", cell[1:-1] if is_literal else cell) if has_marks else cell.split()
        names = (" ".join(item.split()) for item in items)
        found[cell] = [name.strip("'\"") if is_literal else name for name in names if name]
    return found
