"""From a CSV, TSV, JSON-lines or list file to rows under headings. The column that names images shows the way."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from nin.data.listing import File
from nin.data.sources import words
from nin.data.sources.tree import Place, has_image_suffix
from nin.errors import InputError

_JSON_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", *_JSON_SUFFIXES)

# As `key` writes them, from the likeliest down.
_PATH_HEADINGS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename", "imagefile"),
    *("fname", "photo", "picture", "imageid", "imgid", "id", "name"),
)
_PROBED_ROWS = 300
_TITLE_ROWS = 50

Find = Callable[[str], Sequence[Place]]


class Row(NamedTuple):
    number: int  # as an editor counts
    cells: list[str]


@dataclass
class Table:
    name: str
    headings: list[str]  # "1", "2" and so on if the file has none
    has_headings: bool
    rows: list[Row]  # each with a cell for every heading
    path_column: int


class _Probe(NamedTuple):
    """How well one way to split the lines works. A greater one is better."""

    hits: int
    width: int
    path_column: int


class _Candidate(NamedTuple):
    """A column that names images. A greater one is likelier to be meant."""

    has_names: bool
    heading_rank: int
    images: int
    leftness: int


def key(heading: str) -> str:
    """Lower case, singular and without separators."""
    return re.sub(r"[\W_]|(?<!s)s$", "", heading.casefold())


def read_table(file: File, finds: Sequence[Find]) -> Table | None:
    """The table, if any column names images. Each of `finds` is tried only if those before it found too few."""
    try:
        lines = io.StringIO(file.read().decode("utf-8-sig"), newline=None).readlines()
    except UnicodeDecodeError:
        raise InputError(f'{file.name} is not UTF-8. Save it again as "CSV UTF-8".') from None
    splitters: list[Callable[[list[str], bool], Iterator[Row]]] = [partial(_json_rows, file.name)]
    if not file.name.lower().endswith(_JSON_SUFFIXES):
        splitters = [*(partial(_csv_rows, file.name, separator) for separator in "\t,;|"), _spaced_rows, _path_first]
    step = max(1, len(lines) // _PROBED_ROWS)
    sample = lines[:_TITLE_ROWS] + lines[_TITLE_ROWS::step]
    for find in finds:
        probes = [_probe(list(split(sample, False)), find) for split in splitters]
        best = max(probes, key=lambda probe: (probe.hits, probe.width))
        if best.hits and (find is finds[-1] or 2 * best.hits >= len(sample) - 1):
            rows = list(splitters[probes.index(best)](lines, True))
            return _under_headings(file.name, rows, best.path_column, find)
    return None


def _probe(rows: list[Row], find: Find) -> _Probe:
    """The column that names the most images. One of bare numbers, as a row counter is, must yield to others."""
    width = max((len(row.cells) for row in rows), default=0)
    ranked = []
    for column in range(width):
        cells = [row.cells[column] for row in rows if column < len(row.cells)]
        hits = [cell for cell in dict.fromkeys(cells) if find(cell)]
        above = [cell for cell in cells[: cells.index(hits[0])] if not _looks_like_a_file(cell)] if hits else []
        if not hits or (above and words.mentions_masks(above[-1]) and len(above[-1].split()) < 3):
            continue
        known = [_PATH_HEADINGS.index(key(cell)) for cell in above if key(cell) in _PATH_HEADINGS]
        bare = all(cell.isdecimal() for cell in hits)
        if bare and 2 * len(set(cells)) <= len(cells) and not known:
            continue
        images = len({tuple(find(cell)) for cell in hits})
        ranked.append(_Candidate(not bare, -min(known, default=len(_PATH_HEADINGS)), images, -column))
    if not ranked:
        return _Probe(0, 0, 0)
    most = max(candidate.images for candidate in ranked)
    best = max(candidate for candidate in ranked if 2 * candidate.images > most)
    usual_width = sorted(len(row.cells) for row in rows)[len(rows) // 2]
    return _Probe(best.images, usual_width, -best.leftness)


def _looks_like_a_file(cell: str) -> bool:
    return (
        has_image_suffix(cell) or bool(re.search(r"[/\\]", cell)) or (" " not in cell and bool(re.search(r"\d", cell)))
    )


def _under_headings(name: str, rows: list[Row], path_column: int, find: Find) -> Table:
    """The headings are the last row before the first image. Title rows above them are passed over."""
    if rows[0].cells in ([str(len(rows) - 1)], [str(len(rows) - 2)]) and len(rows[-1].cells) > 1:
        rows = rows[1:]  # it counts the others
    heading = None
    for row in islice(rows, _TITLE_ROWS):
        if path_column >= len(row.cells):
            continue
        cell = row.cells[path_column]
        if find(cell) or (heading and key(heading.cells[path_column]) in _PATH_HEADINGS and len(heading.cells) > 1):
            break
        if not _looks_like_a_file(cell):
            heading = row
    body = [row for row in rows if not heading or (row.number > heading.number and row.cells != heading.cells)]
    widths = sorted(len(row.cells) for row in body)
    if heading and len(heading.cells) == 1 < widths[len(widths) // 2]:  # a title, above a table without headings
        heading = None
    headings = heading.cells if heading else [str(i + 1) for i in range(widths[len(widths) // 2])]
    if heading and _lacks_its_first(headings, widths[len(widths) // 2], path_column):
        headings = ["", *headings]
    for row in body:
        if len(row.cells) > len(headings):
            raise InputError(
                f"There are {len(row.cells)} cells in row {row.number} of {name}, under {len(headings)} columns. "
                "Put quotes around any cell that holds the separator."
            )
        row.cells.extend([""] * (len(headings) - len(row.cells)))
    return Table(name, headings, heading is not None, body, path_column)


def _lacks_its_first(headings: list[str], width: int, path_column: int) -> bool:
    """R writes no heading above the rows' names."""
    if len(headings) != width - 1 or key(headings[path_column]) in _PATH_HEADINGS:
        return False
    return path_column == 0 or key(headings[path_column - 1]) in _PATH_HEADINGS


def _trimmed(cells: Iterable[str]) -> list[str]:
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _csv_rows(name: str, separator: str, lines: list[str], strict: bool) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    number = 1
    try:
        for cells in map(_trimmed, reader):
            if cells:
                yield Row(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"Cannot read row {number} of {name}: {error}. Check its quotes.") from None


def _listed(lines: list[str]) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip() and line[0] != "#"]


def _spaced_rows(lines: list[str], strict: bool) -> Iterator[Row]:
    """Caffe's lists. Where rows differ in length, the last cell takes the rest, as a label of several words does."""
    listed = _listed(lines)
    body = listed[2:] if len(listed) > 8 else listed  # a count and headings may stand above it
    width = min((count for _, line in body if (count := len(line.split())) > 1), default=1)
    return (Row(number, line.split(maxsplit=width - 1)) for number, line in listed)


def _path_first(lines: list[str], strict: bool) -> Iterator[Row]:
    """Caffe's lists, with spaces in the paths."""
    for number, line in _listed(lines):
        match = re.fullmatch(r"(.+?\.[A-Za-z]\w{1,3})\s+(.+)", line)
        yield Row(number, list(match.groups()) if match else [line])


def _json_rows(name: str, lines: list[str], strict: bool) -> Iterator[Row]:
    records = {}
    for number, line in _listed(lines):
        try:
            records[number] = dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            if strict:
                raise InputError(f"Row {number} of {name} is not a JSON object. Mend or remove it.") from None
    headings = list(dict.fromkeys(heading for record in records.values() for heading in record))
    yield Row(0, [str(heading) for heading in headings])
    for number, record in records.items():
        yield Row(number, [as_cell(record.get(heading)) for heading in headings])


def as_cell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{'|'.join(map(str, value))}]"
    return "" if value is None else str(value).strip()
