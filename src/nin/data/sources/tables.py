"""A CSV file of paths and labels, with optional split and group columns."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache

from nin.data.listing import File, Listing, Sample, Skipped, split_named
from nin.data.sources.tree import Tree, has_image_suffix
from nin.errors import InputError, some

TABLE_SUFFIXES = (".csv", ".tsv")

# Headings, lower case and without separators, from the likeliest down.
_HEADINGS = {
    "path": (
        *("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename", "imagefile"),
        *("fname", "photo", "picture", "imageid", "id", "name"),
    ),
    "label": ("label", "class", "classname", "category", "target", "tag"),
    "split": ("split", "set", "subset", "dataset", "partition", "isvalid"),
    "group": ("group", "groupid"),
}
_NO_LABEL = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
_TITLE_ROWS = 50

Row = tuple[int, list[str]]


def read_table(table: File, beside: Callable[[str], File | None], tree: Callable[[], Tree]) -> Listing:
    """`beside` finds a file by its path from the table; `tree` lists the table's folder, for partial paths."""
    try:
        lines = io.StringIO(table.read().decode("utf-8-sig"), newline=None).readlines()
    except UnicodeDecodeError:
        raise InputError(f'{table.name} is not UTF-8. Save it again as "CSV UTF-8".') from None
    heading, columns, rows = _layout(table.name, lines)
    by_name = cache(lambda: _index(tree()))
    samples: dict[str, tuple[int, Sample]] = {}
    skipped = []
    for number, row in rows:
        where = f"row {number} of {table.name}"
        if len(row) > len(heading):
            raise InputError(
                f"There are {len(row)} cells in {where}, under {len(heading)} columns. "
                "Put quotes around any cell that holds the separator."
            )
        cells = defaultdict(str, {role: row[i] for role, i in columns.items() if i < len(row)})
        path = cells["path"].replace("\\", "/")
        file = (beside(path) or _by_ending(path, by_name(), where)) if path else None
        if file is None or cells["label"].casefold() in _NO_LABEL:
            skipped.append(Skipped(path, f"it has no label ({where})" if file else f"no such file ({where})"))
            continue
        split = _split(cells["split"], heading[columns["split"]], where) if "split" in columns else "train"
        sample = Sample(file, " ".join(cells["label"].split()), split, cells["group"].casefold())
        first, earlier = samples.setdefault(file.name, (number, sample))
        if earlier[1:] != sample[1:]:
            raise InputError(f"{path} has another label, split or group in {where} than in row {first}. Keep one.")
    if len(samples) <= len(skipped):
        cause = f" The first: {skipped[0].path!r}, {skipped[0].reason}." if skipped else ""
        raise InputError(f"Most rows of {table.name} give no labelled image.{cause} Paths start at the file's folder.")
    _check_spellings(table.name, list(samples.values()))
    return Listing.of([sample for _, sample in samples.values()], skipped)


def _layout(name: str, lines: list[str]) -> tuple[list[str], dict[str, int], Iterator[Row]]:
    """The heading, each role's column and the rows under it. Title rows above the heading are passed over."""
    for start, line in enumerate(lines[:_TITLE_ROWS]):
        try:
            delimiter = csv.Sniffer().sniff(line[:4096].replace("'", ""), ",;\t|").delimiter
        except csv.Error:
            continue
        first = next(_rows(name, [line], delimiter, start, strict=False), (0, []))[1]
        keys = [re.sub(r"[\W_]|(?<!s)s$", "", cell.casefold()) for cell in first]
        columns = {}
        for role, known in _HEADINGS.items():
            if match := next((heading for heading in known if heading in keys), None):
                if keys.count(match) > 1:
                    raise InputError(f"Row {start + 1} of {name} has two columns named {match!r}. Rename one.")
                columns[role] = keys.index(match)
        if "path" in columns and "label" in columns:
            rows = _rows(name, lines[start + 1 :], delimiter, start + 1)
            return first, columns, (row for row in rows if row[1] != first)
        images = [i for i, cell in enumerate(first) if has_image_suffix(cell)]
        if images and len(first) == 2:  # two columns explain themselves, whatever their headings
            return first, {"path": images[0], "label": 1 - images[0]}, _rows(name, lines[start:], delimiter, start)
        if images or ("path" in columns and len(columns) > 1):
            break
    raise InputError(f"{name} has no row of headings with `path` and `label` (`split` and `group` are optional).")


def _rows(name: str, lines: list[str], delimiter: str, before: int, strict: bool = True) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    number = before + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells
            number = before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Cannot read row {number} of {name}: {error}. Check its quotes.") from None


def _split(cell: str, heading: str, where: str) -> str:
    flags = {"true": "val", "1": "val", "false": "train", "0": "train"} if "valid" in heading.casefold() else {}
    if split := flags.get(cell.casefold()) or split_named(cell):
        return split
    raise InputError(f"The split is {cell!r} in {where}. It must be train, val or test.")


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _index(tree: Tree) -> dict[str, list[File]]:
    """Images by every ending of their path, with and without the suffix."""
    index = defaultdict(list)
    for parts, file in tree.items():
        if has_image_suffix(parts[-1]):
            for i in range(len(parts)):
                ending = _normal("/".join(parts[i:]))
                index[ending].append(file)
                index[ending.rpartition(".")[0]].append(file)
    return index


def _by_ending(path: str, index: dict[str, list[File]], where: str) -> File | None:
    found = index.get(_normal(path.removeprefix("./")), [])
    if len(found) > 1:
        raise InputError(f"{path!r} in {where} could be any of {some(f.name for f in found)}. Give its whole path.")
    return found[0] if found else None


def _check_spellings(name: str, samples: list[tuple[int, Sample]]) -> None:
    """`Cat` beside `cat`, or `1.0` beside `1`, is likelier a slip than two classes. Single letters are let be."""
    seen: dict[str, tuple[int, str]] = {}
    for number, sample in samples:
        label = unicodedata.normalize("NFC", sample.label)
        key = re.sub(r"^0*(\d+?)([.,]0+)?$", r"\1", label.casefold() if len(label) > 1 else label)
        first, spelling = seen.setdefault(key, (number, label))
        if spelling != label:
            raise InputError(
                f"{name} has the label {spelling!r} in row {first} and {label!r} in row {number}. "
                "Spell them alike if they are one class, or tell them further apart."
            )
