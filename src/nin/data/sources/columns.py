"""What each column of a table is for, by its heading and its cells."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from nin.data import tags
from nin.data.reading import NO_GROUPS, Reading
from nin.data.sources import words
from nin.data.sources.table_file import key
from nin.errors import InputError, LayoutError, Way, some

# As `key` writes them, from the likeliest down.
_LABEL_HEADINGS = ("label", "class", "classname", "category", "target", "tag", "labelname", "classid", "labelid")
_SPLIT_HEADINGS = ("split", "set", "subset", "partition")
_GROUP_WORDS = ("group", *words.PEOPLE, *words.SPECIMENS, *words.CLIPS)
_LABEL_WORDS = frozenset(
    {
        "label",
        "class",
        "category",
        "dx",
        "diagnosis",
        "diagnostic",
        "labels",
        "findings",
        "finding",
        "disease",
        "breed",
        "species",
        "grade",
        "defect",
    }
)
_ID = "id|uid|instanceuid|no|nr|num|number|name|code|key"
_ABOUT_THE_PICTURE = frozenset(
    {"width", "height", "size", "w", "h", "x", "y", "xmin", "xmax", "ymin", "ymax", "bbox", "roi", "channels"}
    | {"date", "time", "timestamp", "year", "url", "link", "license", "licence", "author", "photographer", "credit"}
    | {"source", "dataset", "camera", "device", "format", "note", "notes", "comment", "comments", "caption", "text"}
    | {"description", "annotator", "age", "sex", "gender", "site", "location", "frame", "index", "unnamed", "bytes"}
)
_BLANK = frozenset({"", "n/a", "#n/a", "nan", "null", "<na>"})
_TICKS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"[-+]?\d+(?:[.,](\d+))?(?:e[-+]?\d+)?")
_SEVERAL = Way("If an image may have several labels, or none", ["--multi-label"])
_NO_RANK = len(_GROUP_WORDS) + 1
_FEWEST_IDS = 8  # an unknown id with fewer values is a kind of thing, such as a camera, and not one thing


@dataclass
class Column:
    heading: str
    cells: Sequence[str]

    @cached_property
    def values(self) -> set[str]:
        return {cell for cell in set(self.cells) if cell.casefold() not in _BLANK}

    @cached_property
    def is_flag(self) -> bool:
        """Ticks, but for a few slips at most."""
        slips = {value for value in self.values if _tick(value) is None}
        count = sum(cell in slips for cell in self.cells)
        return len(slips) < len(self.values) and count <= min(2, len(self.cells) // 10)

    @cached_property
    def is_numeric(self) -> bool:
        return all(_NUMBER.fullmatch(value) or value == "NA" for value in self.values)

    @cached_property
    def has_fractions(self) -> bool:
        return self.is_numeric and any(re.search(r"[.,]\d*[1-9]", value) for value in self.values)

    @property
    def could_be_classes(self) -> bool:
        return 1 < len(self.values) <= 0.8 * len(self.cells) and not self.has_fractions

    @property
    def is_about_the_picture(self) -> bool:
        found = set(words.letters(self.heading))
        return not self.heading or (not _ABOUT_THE_PICTURE.isdisjoint(found) and _LABEL_WORDS.isdisjoint(found))

    @property
    def sounds_like_labels(self) -> bool:
        return not _LABEL_WORDS.isdisjoint(words.words(self.heading))

    def says_the_same_as(self, cells: Sequence[str]) -> bool:
        return len(set(zip(self.cells, cells, strict=True))) == len(set(self.cells)) == len(set(cells))


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What is known of a table besides its columns."""

    name: str
    numbers: Sequence[int]  # of the rows
    reading: Reading
    has_headings: bool = True
    is_data: bool = True  # the user passed this very file, so it is meant to give labels
    classes: Collection[str] = ()  # the names of class folders


@dataclass
class Roles:
    """Each list has a cell for each row, which is "" where the row says nothing."""

    labels: Sequence[str] = ()
    splits: Sequence[str] = ()
    groups: Sequence[str] = ()
    folds: Sequence[str] = ()
    label_column: str | None = None
    uses: dict[str, str] = field(default_factory=dict)
    candidates: list[Column] = field(default_factory=list)  # could be the labels, where that was left in doubt
    doubt: LayoutError | None = None


def assign_roles(columns: list[Column], setting: Setting) -> Roles:
    reading, roles = setting.reading, Roles()
    label = named(columns, reading.labels) if reading.labels else _usual_label(columns, setting)
    group = named(columns, reading.groups) if reading.groups else None
    rest = [column for column in columns if column is not label and column is not group]
    if split := _split_column(rest, setting):
        roles.splits, roles.uses[split.heading] = _splits(split, setting), "splits"
        rest.remove(split)
    identities = sorted((column for column in rest if _group_rank(column) != _NO_RANK), key=_group_rank)
    folds = [column for column in rest if re.fullmatch(r"(k|cv|strat)?fold(id)?", key(column.heading))]
    rest = [column for column in rest if column not in identities and column not in folds]

    if reading.label_pattern or (reading.labels and not label):
        label = None
    elif label is None:
        label = _unusual_label(rest, identities, len(columns), setting, roles)
    if label:
        roles.label_column, roles.uses[label.heading] = label.heading, "labels"
        roles.labels = _tags(label) if reading.multi_label else _labels(label)
        if reading.multi_label is None and not reading.first_release and _holds_lists(label):
            roles.labels, roles.candidates, roles.doubt = (), [label], _several_labels(label, setting)

    if not reading.groups and not reading.group_pattern:
        group = _group_column([column for column in identities if column is not label], roles.labels, reading)
    if group:
        roles.groups, roles.uses[group.heading] = _groups(group, reading), "groups"
    if folds and reading.groups != NO_GROUPS and not reading.first_release:
        roles.folds, roles.uses[folds[0].heading] = _groups(folds[0], reading), "folds, which the split keeps whole"
    return roles


@lru_cache(1 << 10)
def _tick(cell: str) -> bool | None:
    if _NUMBER.fullmatch(cell.casefold()):
        return {1.0: True, 0.0: False, -1.0: False}.get(float(cell.replace(",", ".")))
    return _TICKS.get(cell.casefold())


def named(columns: Sequence[Column], heading: str) -> Column | None:
    exact = [column for column in columns if column.heading == heading]
    return next(iter(exact or [column for column in columns if key(column.heading) == key(heading)]), None)


def _usual_label(columns: list[Column], setting: Setting) -> Column | None:
    for heading in _LABEL_HEADINGS:
        found = [column for column in columns if key(column.heading) == heading]
        if len(found) > 1:
            raise InputError(f"{setting.name} has two columns named {heading!r}. Rename one.")
        if found and (setting.is_data or not found[0].has_fractions):
            return found[0]
    return None


def _unusual_label(
    rest: list[Column], identities: list[Column], width: int, setting: Setting, roles: Roles
) -> Column | None:
    """The one column that can be the labels. Where there is none, `roles` gets one-hot labels or the doubt."""
    if setting.is_data and width == 1 and (only := rest or [c for c in identities if key(c.heading) in _GROUP_WORDS]):
        return only[0]
    for column in rest:
        if column.values and not column.is_numeric and column.values <= set(setting.classes):
            return column
    flags = [column for column in rest if column.is_flag]
    has_better = any(column.sounds_like_labels and column.could_be_classes for column in rest if not column.is_flag)
    if len(flags) > 1 and setting.has_headings and not has_better:
        _take_one_hot(flags, setting, roles)
        return None
    unknown = [column for column in rest if column.values and not column.is_about_the_picture]
    if not setting.has_headings and len(unknown) > 1:  # bare numbers beside a path are a box or a size
        unknown = [column for column in unknown if not column.is_numeric]
    likely = [c for c in unknown if c.could_be_classes or (setting.reading.multi_label and not c.has_fractions)]
    likely.sort(key=lambda column: (not column.sounds_like_labels, column.is_flag, column.is_numeric))
    if len(likely) == 1 and (len(unknown) == 1 or likely[0].sounds_like_labels):
        return likely[0]
    roles.candidates = likely
    if offered := likely or [column for column in (*rest, *identities) if column.could_be_classes]:
        headings = some((column.heading for column in offered), 12)
        roles.doubt = LayoutError(
            f"{setting.name} does not say which column holds the labels. It could be: {headings}.",
            [label_way(column.heading, column.values) for column in offered[:4]],
        )
    return None


def label_way(heading: str, values: Collection[str]) -> Way:
    return Way(f"For the column {heading} ({some(sorted(values), 4)})", ["--labels", heading])


def _take_one_hot(flags: list[Column], setting: Setting, roles: Roles) -> None:
    for column in flags:
        for number, cell in zip(setting.numbers, column.cells, strict=True):
            if cell in column.values and _tick(cell) is None:
                raise InputError(f"{column.heading} is {cell!r} in row {number} of {setting.name}. It must be 0 or 1.")
    rows = zip(*(column.cells for column in flags), strict=True)
    ticked = [[column.heading for column, cell in zip(flags, row, strict=True) if _tick(cell)] for row in rows]
    if setting.reading.multi_label:
        roles.labels = list(map(tags.joined, ticked))
        roles.uses |= {column.heading: "labels, a column each" for column in flags}
        return
    counts = Counter(map(len, ticked))
    if counts[1] >= 0.9 * len(ticked) and max(counts) == 1:
        roles.labels = [names[0] if names else "" for names in ticked]
        roles.uses |= {column.heading: "labels, one-hot" for column in flags}
        return
    odd = next(i for i, names in enumerate(ticked) if len(names) == (max(counts) if max(counts) > 1 else 0))
    roles.candidates = flags
    roles.doubt = LayoutError(
        f"The columns {some(column.heading for column in flags)} of {setting.name} are not one-hot: row "
        f"{setting.numbers[odd]} ticks {len(ticked[odd])} of them.",
        [_SEVERAL, Way(f"To learn {flags[0].heading} alone", ["--labels", flags[0].heading])],
    )


def _labels(column: Column) -> list[str]:
    """`NA` is a class among other codes in capitals, and `-` among other signs. Elsewhere they stand for no label."""
    others = column.values - {"NA", "-", "?"}
    blank = set()
    if not (others and all(value.isupper() for value in others)):
        blank.add("NA")
    if not any(len(value) == 1 and not value.isalnum() for value in others):
        blank |= {"-", "?"}
    tidy = {value: " ".join(value.split()) for value in column.values - blank}
    if all(value.startswith("[") and value.endswith("]") for value in tidy):  # lists of one
        tidy = {value: "|".join(names) for value, names in tags.split_cells(tidy).items()}
    return [tidy.get(cell, "") for cell in column.cells]


def _tags(column: Column) -> list[str]:
    """A blank cell says that nothing is present."""
    lists = tags.split_cells(column.values)
    return [tags.joined(lists.get(cell, ())) for cell in column.cells]


def _holds_lists(column: Column) -> bool:
    """`clear forest` and `haze water`, but not `great dane` and `golden retriever`."""
    separator = next((mark for mark in "|;," if any(mark in value for value in column.values)), None)
    lists = [set(names) for names in tags.split_cells(column.values).values() if names]
    if column.has_fractions or all(len(items) == 1 for items in lists):
        return False
    if all(value.startswith("[") for value in column.values):
        return True
    alone = set().union(*(items for items in lists if len(items) == 1))
    if any(len(items) > 1 and items <= alone for items in lists) and separator:
        return True
    uses = Counter(item for items in lists for item in items)
    mostly_shared = 2 * sum(count > 1 for count in uses.values()) >= len(uses)
    made_of_others = 4 * sum(len(items) > 1 and items <= alone for items in lists) >= sum(len(i) > 1 for i in lists)
    is_plural = column.heading.casefold().endswith("s") and key(column.heading) not in ("class", "specie", "diagnosi")
    return made_of_others or (mostly_shared and (is_plural or separator in ("|", ";") or key(column.heading) == "tag"))


def _several_labels(column: Column, setting: Setting) -> LayoutError:
    example = max(sorted(column.values), key=lambda value: len(re.split("[|;, ]", value)))
    return LayoutError(
        f"The column {column.heading} of {setting.name} seems to hold lists of labels, such as {example!r}.",
        [_SEVERAL, Way("If each whole cell is one class", ["--single-label"])],
    )


def _split_column(columns: list[Column], setting: Setting) -> Column | None:
    if setting.reading.first_release:
        return next((c for c in columns if key(c.heading) in (*_SPLIT_HEADINGS, "dataset", "isvalid")), None)
    for column in columns:
        splits = set(map(words.split_mentioned, column.values))
        names_splits = bool(splits) and None not in splits and (len(splits) > 1 or len(column.values) == 1)
        if key(column.heading) in _SPLIT_HEADINGS and (any(splits) or key(column.heading) in ("split", "partition")):
            return column
        if names_splits or (column.is_flag and _flagged_split(column.heading)):
            return column
        if len(splits - {None}) > 1 and len(column.values) <= 5:  # one of them is misspelt
            return column
    return None


def _flagged_split(heading: str) -> str | None:
    return words.split_mentioned(heading) if words.words(heading)[:1] in (("is",), ("in",), ("for",)) else None


def _splits(column: Column, setting: Setting) -> list[str]:
    meaning = {cell: words.split_named(cell) or words.split_mentioned(cell) for cell in set(column.cells)}
    if column.is_flag and (ticked := _flagged_split(column.heading) or ("valid" in key(column.heading) and "val")):
        other = "test" if ticked == "train" else "train"
        meaning = {cell: ticked if _tick(cell) else other for cell in column.values if _tick(cell) is not None}
    for number, cell in zip(setting.numbers, column.cells, strict=True):
        if not meaning.get(cell):
            raise InputError(
                f"The split is {cell!r} in row {number} of {setting.name}. It must be train, val or test. "
                f"If the column {column.heading} is not about splits, rename it."
            )
    return [meaning[cell] or "" for cell in column.cells]


def _group_rank(column: Column) -> int:
    """The wider the thing that the column identifies, the lower."""
    heading = key(column.heading)
    for rank, word in enumerate(_GROUP_WORDS):
        if re.fullmatch(f"{word}({_ID})?|.*{word}u?id", heading):
            return rank
    found = words.letters(column.heading)
    is_id = len(found) > 1 and found[-1] in ("id", "uid", "serial") and _LABEL_WORDS.isdisjoint(found)
    if (is_id or heading in ("serial", "serialnumber")) and _FEWEST_IDS <= len(column.values) < len(column.cells):
        return len(_GROUP_WORDS)
    return _NO_RANK


def _group_column(identities: list[Column], labels: Sequence[str], reading: Reading) -> Column | None:
    for column in identities:
        is_plain = key(column.heading) in ("group", "groupid")
        if reading.first_release and not is_plain:
            continue
        is_clip = key(column.heading).startswith(words.CLIPS)
        if is_plain or is_clip or not (labels and column.says_the_same_as(labels)):
            return column
    return None


def _groups(column: Column, reading: Reading) -> list[str]:
    unknown = {""} if reading.first_release else _BLANK | {"na", "none", "unknown", "-", "?", "-1"}
    return ["" if cell.casefold() in unknown else cell.casefold() for cell in column.cells]
