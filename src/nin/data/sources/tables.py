"""The evidence of tables and lists: the images that their rows name, and what their columns say of them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from nin.data import tags
from nin.data.listing import File, Skipped
from nin.data.reading import Reading
from nin.data.sources import words
from nin.data.sources.columns import Column, Setting, assign_roles
from nin.data.sources.finder import Finder, narrowed
from nin.data.sources.folders import excluding
from nin.data.sources.proposal import TableProposal
from nin.data.sources.table_file import Row, Table, read_table
from nin.data.sources.tree import Place, Tree, has_image_suffix
from nin.errors import InputError, LayoutError, Way, some

_ANSWERS = frozenset({"submission", "predictions", "prediction"})
_OUR_ANSWERS = ["path", "label", "probability"]  # as `nin predict --csv` begins
_GLANCE_BYTES = 1 << 14


def propose_table(file: File, place: Place, finder: Finder, reading: Reading) -> TableProposal:
    """The table that the user passed."""
    table = read_table(file, [partial(finder.exactly, folder=()), partial(finder.find, folder=())])
    if table is None:
        raise InputError(
            f"No column of {file.name} names an image: there is no such file for any of its cells. It needs a "
            "column of paths, which start at the file's folder, and one of labels."
        )
    return _proposal(table, place, finder, reading, is_data=True)


def propose_tables(
    tables: Tree, finder: Finder, reading: Reading, classes: Collection[str], notes: list[str]
) -> list[TableProposal]:
    """Those of a folder's text files that name its images. `notes` is told of the tables that were passed over."""
    proposals, unrelated = [], {}
    numbering: dict[Place, dict[str, Place]] = {}  # by folder
    for place, file in tables.items():
        if not _ANSWERS.isdisjoint(words.words(place[-1])):
            notes.append(f"{'/'.join(place)} is not used: by its name it holds answers, and not labels")
            continue
        try:
            table = _related(file, place, finder)
            if table is None:
                unrelated[place] = file
            elif table.headings[:3] == _OUR_ANSWERS:
                notes.append(f"{'/'.join(place)} is not used: it holds a model's answers")
            else:
                proposals.append(_proposal(table, place, finder, reading, classes=classes))
                numbering[place[:-1]] = _numbering(table, proposals[-1]) or numbering.get(place[:-1], {})
        except LayoutError:
            raise
        except InputError as error:
            raise LayoutError(str(error), [Way("To do without that file", excluding(["/".join(place)]))]) from None
    for place, file in list(unrelated.items()):
        finder.numbered = numbering.get(place[:-1], {})
        if finder.numbered and (table := _related(file, place, finder)) and len(table.rows) == len(finder.numbered):
            proposals.append(_proposal(table, place, finder, reading, classes=classes))
            del unrelated[place]
    finder.numbered = {}
    worth_naming = [p for p in unrelated if not p[-1].lower().endswith(".txt") or words.splits_mentioned(p[-1])]
    if worth_naming:
        notes.append(f"Not used, since no column names the images: {some(map('/'.join, worth_naming))}")
    return proposals


def _related(file: File, place: Place, finder: Finder) -> Table | None:
    """The table, if it is about these images. A glance at its first bytes spares a large or foreign file the rest."""
    find = partial(finder.find, folder=place[:-1])
    glance = file.read()[:_GLANCE_BYTES].replace(b"\0", b"").decode(errors="replace")
    cells = {cell.strip(" \"'") for cell in re.split(r"[\r\n\t,;|]|\": ", glance)} | set(glance.split())
    if not any(has_image_suffix(cell) or find(cell) for cell in cells):
        return None
    try:
        table = read_table(file, [find])
    except InputError:
        if place[-1].lower().endswith(".txt") and not words.splits_mentioned(place[-1]):
            return None  # prose that happens to name an image
        raise
    if table is None:
        return None
    paths = [row.cells[table.path_column] for row in table.rows]
    if all(path.isdecimal() for path in paths) and not _numbers_are_ids(table, paths, find):
        return None
    return table


def _numbers_are_ids(table: Table, paths: list[str], find: partial[list[Place]]) -> bool:
    """Numbers name images by chance in a log, or in a list of the classes, whose every row says something new."""
    heading = table.headings[table.path_column].casefold()
    if table.has_headings and not re.search("id|image|img|file|name|photo|pic|nr|no|num|index", heading):
        return False
    if 2 * sum(bool(find(path)) for path in paths) <= len(paths):
        return False
    columns = list(zip(*(row.cells for row in table.rows), strict=True))
    return len(columns) == 1 or any(len(set(cells)) < len(cells) for cells in columns)


def _numbering(table: Table, proposal: TableProposal) -> dict[str, Place]:
    """What a list of `17 bird/a.jpg` calls each image."""
    numbers = [row.cells[0] for row in table.rows]
    is_index = len(table.headings) == 2 and table.path_column == 1 and all(map(str.isdecimal, numbers))
    if is_index and len(set(numbers)) == len(numbers) == len(proposal.listed):
        return dict(zip(numbers, proposal.listed, strict=True))
    return {}


def _proposal(
    table: Table, place: Place, finder: Finder, reading: Reading, is_data: bool = False, classes: Collection[str] = ()
) -> TableProposal:
    proposal = TableProposal("/".join(place))
    named_split = next(filter(None, map(words.split_mentioned, (words.stem(place[-1]), *reversed(place[:-1])))), None)
    found = list(_located(table, place[:-1], named_split, finder, proposal.missing))
    proposal.excluded = len(table.rows) - len(found) - len(proposal.missing)
    rows, places = [row for row, _ in found], [image for _, image in found]
    columns = [
        Column(heading, [row.cells[i] for row in rows])
        for i, heading in enumerate(table.headings)
        if i != table.path_column
    ]
    if _is_split_list(table, place, columns):
        columns, named_split = [_numbered_splits(columns[0], place)], None
    elif len(columns) == 1 and not table.has_headings and not is_data:  # identity.txt, patients.txt
        kinds = [word for word in words.words(place[-1]) if word.removesuffix("s") in words.PEOPLE]
        columns[0].heading = kinds[0] if kinds else columns[0].heading
    numbers = [row.number for row in rows]
    setting = Setting(
        name=table.name,
        numbers=numbers,
        reading=reading,
        has_headings=table.has_headings,
        is_data=is_data,
        classes=classes,
    )
    roles = assign_roles(columns, setting)
    if clash := _clash(table.name, numbers, places, roles.splits, roles.groups):
        raise InputError(clash)
    if reading.multi_label and roles.labels:
        roles.labels = _gathered(places, roles.labels)
    elif clash := _clash(table.name, numbers, places, roles.labels):  # it may list the objects in each picture
        roles.candidates = [Column(roles.label_column or "", roles.labels)]
        roles.labels, roles.doubt = (), LayoutError(clash, [Way("If it has both", ["--multi-label"])])
    _check_spellings(table.name, numbers, roles.labels)

    def by_place(cells: Sequence[str]) -> dict[Place, str]:
        return {image: cell for image, cell in zip(places, cells, strict=False) if cell}

    proposal.listed = list(dict.fromkeys(places))
    proposal.named_split = None if is_data else named_split
    proposal.labels, proposal.splits = by_place(roles.labels), by_place(roles.splits)
    proposal.groups, proposal.folds = by_place(roles.groups), by_place(roles.folds)
    proposal.candidates = {column.heading: by_place(column.cells) for column in roles.candidates}
    proposal.doubt, proposal.label_column = roles.doubt, roles.label_column
    proposal.uses = {table.headings[table.path_column]: "images"}
    proposal.uses |= {column.heading: roles.uses.get(column.heading, "") for column in columns}
    for number, image, label in zip(numbers, places, roles.labels, strict=False):
        if not label:
            proposal.left_out[image] = f"it has no label (row {number} of {table.name})"
    return proposal


def _located(
    table: Table, folder: Place, named_split: str | None, finder: Finder, missing: list[Skipped]
) -> Iterator[tuple[Row, Place]]:
    for row in table.rows:
        cell = row.cells[table.path_column]
        found = finder.find(cell, folder)
        if len(found) > 1:
            split = next(filter(None, map(words.split_named, row.cells)), named_split)
            found = narrowed(found, folder, row.cells, split)
        if len(found) > 1:
            first, second = found[:2]
            depth = next(i for i, (a, b) in enumerate(zip(first, second, strict=False), 1) if a != b)
            unwanted = "/".join(second[:depth])
            options = excluding([unwanted])
            if words.stem(first[-1]) == words.stem(second[-1]) and first[:-1] == second[:-1]:
                unwanted = f"*.{second[-1].rpartition('.')[2]}"
                options = ["--exclude", unwanted]
            raise LayoutError(
                f"{cell!r} in row {row.number} of {table.name} could be any of {some(map('/'.join, found))}. "
                "Give its whole path.",
                [Way(f"To do without {unwanted}", options)],
            )
        if not found:
            missing.append(Skipped(cell.replace("\\", "/"), f"no such file (row {row.number} of {table.name})"))
        elif not finder.is_excluded(found[0]):
            yield row, found[0]


def _is_split_list(table: Table, place: Place, columns: list[Column]) -> bool:
    """`train_test_split.txt` and `list_eval_partition.txt` give each image a number for its split."""
    name = words.words(place[-1])
    says_so = "partition" in name or ("split" in name and len(words.splits_mentioned(place[-1])) != 1)
    return says_so and len(columns) == 1 and columns[0].is_numeric and (not table.has_headings or "partition" in name)


def _numbered_splits(column: Column, place: Place) -> Column:
    meaning = {}
    if column.values == {"0", "1", "2"}:
        meaning = {"0": "train", "1": "val", "2": "test"}
    elif column.values == {"0", "1"} and words.words(place[-1])[:2] == ("train", "test"):
        meaning = {"1": "train", "0": "test"}
    told = ", ".join(f"{number} is {split}" for number, split in meaning.items())
    if not meaning:
        raise InputError(f"{'/'.join(place)} gives splits as numbers. Write train, val or test in their place.")
    return Column(f"{column.heading} ({told})", [meaning.get(cell, cell) for cell in column.cells])


def _gathered(places: list[Place], labels: Sequence[str]) -> list[str]:
    """An image may have a row for each of its labels."""
    found: dict[Place, list[str]] = defaultdict(list)
    for place, label in zip(places, labels, strict=True):
        found[place] += tags.parted(label)
    return [tags.joined(found[place]) for place in places]


def _clash(name: str, numbers: list[int], places: list[Place], *columns: Sequence[str]) -> str | None:
    first_row: dict[Place, int] = {}
    for i, place in enumerate(places):
        first = first_row.setdefault(place, i)
        if first != i and any(cells and cells[first] != cells[i] for cells in columns):
            return (
                f"{'/'.join(place)} has another label, split or group in row {numbers[i]} of {name} than in row "
                f"{numbers[first]}. Keep one."
            )
    return None


def _check_spellings(name: str, numbers: list[int], labels: Sequence[str]) -> None:
    """`Cat` beside `cat`, or `1.0` beside `1`, is likelier a slip than two classes. Single letters are let be."""
    first_row: dict[str, int] = {}
    for number, label in zip(numbers, labels, strict=False):
        for tag in tags.parted(label):
            first_row.setdefault(tag, number)
    seen: dict[str, tuple[int, str]] = {}
    for label, number in first_row.items():
        label = unicodedata.normalize("NFC", label)
        plain = re.sub(r"^0*(\d+?)([.,]0+)?$", r"\1", _bare(label) if len(label) > 1 else label)
        first, spelling = seen.setdefault(plain, (number, label))
        if spelling != label:
            raise InputError(
                f"{name} has the label {spelling!r} in row {first} and {label!r} in row {number}. "
                "Spell them alike if they are one class, or tell them further apart."
            )


def _bare(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".\0")
