"""The one place that weighs the proposals: it takes labels, splits and groups from them, or refuses."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nin.data.listing import Listing, Sample, Skipped
from nin.data.reading import NO_GROUPS, Reading
from nin.data.sources import names, words
from nin.data.sources.columns import label_way
from nin.data.sources.folders import excluding, folder_splits
from nin.data.sources.proposal import Proposal, TableProposal
from nin.data.sources.tree import Place, Tree
from nin.errors import InputError, LayoutError, Way, some

_HEADINGS_SHOWN = 30


@dataclass(frozen=True, kw_only=True)
class Evidence:
    origin: object
    reading: Reading
    pictures: Tree
    folders: Proposal
    tables: list[TableProposal]
    count_all: Callable[[], int]  # the pictures in the folder, whether or not a table names them
    table_is_data: bool = False  # the user passed the one table, and not a folder
    classes_are_known: bool = False  # the folders bear the names of a model's classes

    @property
    def has_class_folders(self) -> bool:
        return self.folders.doubt is None and len(self.folders.classes) > 1


def choose(evidence: Evidence) -> Listing:
    _check_columns(evidence)
    chosen = _labels(evidence)
    splits, unlisted = _splits(evidence, chosen)
    left_out = chosen.left_out | dict.fromkeys(unlisted, "no list of a split names it")
    left_out |= _placeholders(chosen, splits)
    labels = {place: label for place, label in chosen.labels.items() if place not in left_out}
    grouping = _groups(evidence, labels, splits)
    folds = {place: fold for table in evidence.tables for place, fold in table.folds.items()}
    samples = [
        Sample(
            evidence.pictures[place],
            label,
            splits.get(place, "train"),
            grouping.groups.get(place, ""),
            folds.get(place, ""),
        )
        for place, label in labels.items()
    ]
    skipped = [
        Skipped(file.name, left_out.get(place, "no table gives it a label"))
        for place, file in evidence.pictures.items()
        if place not in labels
    ]
    missing = {row.path: row for table in evidence.tables for row in table.missing}
    listing = Listing.of(samples, [*missing.values(), *skipped], bool(evidence.reading.multi_label))
    listing.notes = [f"Labels: from {chosen.source}", *_accounts(evidence.tables, chosen)]
    if grouping.groups:
        listing.notes.append(f"Groups: {len(set(grouping.groups.values())):,}, from {grouping.source}")
    return listing


def _check_columns(evidence: Evidence) -> None:
    reading, tables = evidence.reading, evidence.tables
    for role, heading in (("labels", reading.labels), ("groups", reading.groups)):
        if not heading or (role, heading) == ("groups", NO_GROUPS):
            continue
        if not tables:
            raise InputError(
                f"--{role} names a column ({heading}), and {evidence.origin} has no table of its images. To take "
                f"{role} from the paths, use --{role[:-1]}-pattern."
            )
        if not any(role in table.uses.values() for table in tables):
            known = some(dict.fromkeys(name for table in tables for name in table.uses), _HEADINGS_SHOWN)
            sources = some(table.source for table in tables)
            raise InputError(f"There is no column {heading!r} for --{role} in {sources}. The columns are: {known}.")


def _labels(evidence: Evidence) -> Proposal:
    reading, folders = evidence.reading, evidence.folders
    if reading.label_pattern:
        return names.propose_pattern(evidence.pictures, reading.label_pattern)
    labelled = [table for table in evidence.tables if table.labels]
    asked = evidence.table_is_data or reading.labels or reading.multi_label
    overlaps = any(place in folders.labels for table in labelled for place in table.labels)
    if evidence.has_class_folders and not (asked and overlaps):
        return _folders_with_tables(evidence)
    chosen = _merged(labelled, evidence)
    for table in sorted(evidence.tables, key=lambda table: -len(table.listed)):
        is_needed = any(place not in chosen.labels for place in table.listed)
        if table.doubt and is_needed and (table.candidates or not labelled):
            raise table.doubt.offering(names.pattern_ways(evidence.pictures))
    if labelled:
        return chosen
    ways = list(names.pattern_ways(evidence.pictures))
    if folders.doubt and evidence.table_is_data:
        seen = f"{evidence.origin} has no row of headings with `path` and `label`, and no column that could be labels."
        raise LayoutError(seen, ways)
    if folders.doubt:
        seen = "".join(f" {table.source} has no column of labels." for table in evidence.tables[:3])
        raise LayoutError(
            folders.doubt.seen + seen, [*ways, *folders.doubt.ways] if folders.labels else [*folders.doubt.ways, *ways]
        )
    if ways and not evidence.classes_are_known:
        (only,) = folders.classes
        whole = Way(f"If all are of the class {only}", ["--label-pattern", f"(?:^|/)({re.escape(only)})/"])
        raise LayoutError(
            f"{evidence.origin} has one class folder, {only}, but its files' names differ.", [*ways, whole]
        )
    return folders


def _merged(tables: list[TableProposal], evidence: Evidence) -> Proposal:
    merged = Proposal(some((table.source for table in tables), 3))
    for table in tables:
        for place, label in table.labels.items():
            if merged.labels.setdefault(place, label) != label:
                other = next(earlier for earlier in tables if place in earlier.labels)
                raise LayoutError(
                    f"{'/'.join(place)} is {other.labels[place]!r} in {other.source}, but {label!r} in {table.source}.",
                    [_keeping(one, tables) for one in (other, table)],
                )
    for table in tables:
        merged.left_out |= {place: why for place, why in table.left_out.items() if place not in merged.labels}
    unlabelled = [row for table in tables for row in table.missing]
    if tables and len(merged.labels) <= len(unlabelled) and not _covers_the_folder(merged, evidence):
        raise InputError(
            f"Most rows of {merged.source} give no labelled image. The first: {unlabelled[0].path!r}, "
            f"{unlabelled[0].reason}. Paths start at the file's folder."
        )
    return merged


def _covers_the_folder(merged: Proposal, evidence: Evidence) -> bool:
    """As when only part of a large set was fetched."""
    return 2 * len(merged.labels) > evidence.count_all()


def _keeping(kept: TableProposal, tables: list[TableProposal]) -> Way:
    """Leave out the tables that are not of one family with `kept`, as train1.txt and test1.txt are."""
    unwanted = [table.source for table in tables if _family(table) != _family(kept)]
    if not unwanted:
        listed = set(kept.listed)
        unwanted = [table.source for table in tables if table is not kept and not listed.isdisjoint(table.listed)]
    return Way(f"To go by {kept.source}", excluding(unwanted))


def _family(table: TableProposal) -> list[str]:
    return [word for word in words.words(table.source) if not words.splits_mentioned(word)]


def _folders_with_tables(evidence: Evidence) -> Proposal:
    """Class folders hold, unless a table says otherwise. A table may label the images that are in none."""
    folders = evidence.folders
    chosen = Proposal(folders.source, dict(folders.labels), folders.splits, left_out=dict(folders.left_out))
    renaming = {name: name for name in folders.classes}
    for table in evidence.tables:
        columns = {table.label_column or "": table.labels} if table.labels else table.candidates
        matches = [_renaming(cells, folders) for cells in columns.values()]
        if columns and all(match is None for match in matches):
            raise _contradiction(table, columns, evidence)
        if table.labels:
            renaming |= matches[0] or {}
    for table in evidence.tables:
        added = {place: label for place, label in table.labels.items() if place not in chosen.labels}
        if any(label in renaming for label in added.values()):
            chosen.source += f" and {table.source}"
            for place, label in added.items():
                chosen.labels[place] = renaming.get(label, label)
                chosen.left_out.pop(place, None)
        else:
            chosen.left_out |= dict.fromkeys(added, f"its label in {table.source} is none of the class folders")
    return chosen


def _renaming(cells: dict[Place, str], folders: Proposal) -> dict[str, str] | None:
    """Each label's folder, if the column sorts the images as the folders do."""
    pairs = {(cell, folders.labels[place]) for place, cell in cells.items() if place in folders.labels}
    renaming = dict(pairs)
    if not len(pairs) == len(renaming) == len(set(renaming.values())):
        return None
    classes = folders.classes
    if any(cell in classes and cell != folder and not cell.isdecimal() for cell, folder in pairs):
        return None
    return renaming


def _contradiction(table: TableProposal, columns: dict[str, dict[Place, str]], evidence: Evidence) -> LayoutError:
    if table.doubt and (evidence.table_is_data or evidence.reading.labels):
        return table.doubt
    folders = evidence.folders
    ways = [label_way(heading, set(cells.values())) for heading, cells in list(columns.items())[:3] if heading]
    ways = table.doubt.ways if table.doubt else ways or [Way(f"To go by {table.source}", inside=table.source)]
    cells = next(iter(columns.values()))
    shared = [place for place in cells if place in folders.labels]
    place = next((place for place in shared if cells[place] != folders.labels[place]), shared[0])
    return LayoutError(
        f"The folders of {evidence.origin} ({some(sorted(folders.classes))}) could be the classes, but {table.source} "
        f"sorts the images another way: it gives {cells[place]!r} for {'/'.join(place)}.",
        [*ways, Way("For the folders", excluding([table.source]))],
    )


def _splits(evidence: Evidence, chosen: Proposal) -> tuple[dict[Place, str], list[Place]]:
    """A column outranks the name of a list, and that the folders. Also the images that the lists pass over."""
    splits = dict(chosen.splits)
    if chosen is not evidence.folders and not evidence.reading.first_release:
        splits = folder_splits({p: label for p, label in chosen.labels.items() if p not in splits}) | splits
        if evidence.table_is_data and "train" not in splits.values():
            splits = {}
    told: dict[Place, str] = {}
    teller: dict[Place, TableProposal] = {}
    overruled = set()
    tables = sorted(evidence.tables, key=lambda table: (not table.splits, table.named_split == "train"))
    for table in tables:
        claims = table.splits or dict.fromkeys(table.listed if table.named_split else (), table.named_split or "")
        for place, split in claims.items():
            if place not in told:
                is_held_out = not table.splits and split == "train" and place in splits
                told[place], teller[place] = splits[place] if is_held_out else split, table
            elif told[place] != split and not (teller[place].splits and not table.splits):
                if not _is_trainval(table):  # one list of all the training images may include the validation list
                    overruled.add(table.source)
                if split != "train" or table.splits or len(overruled) > 1:
                    raise _two_splits(place, teller[place], table, evidence.tables)
    unlisted = []
    if "train" in told.values() and len(set(told.values())) > 1:
        unlisted = [place for place in chosen.labels if place not in told and place not in splits]
    return splits | told, unlisted


def _is_trainval(table: TableProposal) -> bool:
    return "trainval" in "".join(words.words(table.source))


def _two_splits(place: Place, first: TableProposal, second: TableProposal, tables: list[TableProposal]) -> LayoutError:
    lists = [table for table in tables if table.splits or table.named_split]
    kept = next((table for table in lists if table.labels), lists[0])
    return LayoutError(
        f"{first.source} and {second.source} put {'/'.join(place)} in different splits.", [_keeping(kept, lists)]
    )


def _placeholders(chosen: Proposal, splits: dict[Place, str]) -> dict[Place, str]:
    """A test table that gives every image -1 or `unknown` has no labels."""
    classes = defaultdict(set)
    for place, label in chosen.labels.items():
        classes[splits.get(place, "train")].add(label)
    if len(classes["train"]) < 2 or len(classes["test"]) != 1 or classes["test"] <= classes["train"]:
        return {}
    reason = f"every test image has the label {min(classes['test'])!r}, which no training image has"
    return {place: reason for place in chosen.labels if splits.get(place) == "test"}


def _groups(evidence: Evidence, labels: dict[Place, str], splits: dict[Place, str]) -> Proposal:
    reading = evidence.reading
    if reading.group_pattern:
        return names.propose_group_pattern(labels, reading.group_pattern)
    if tables := [table for table in evidence.tables if table.groups]:
        groups = {place: group for table in tables for place, group in table.groups.items() if place in labels}
        return Proposal(some((table.source for table in tables), 3), groups=groups)
    if reading.groups == NO_GROUPS or reading.first_release:
        return Proposal("nothing")
    return names.propose_groups(labels, splits)


def _accounts(tables: list[TableProposal], chosen: Proposal) -> Iterator[str]:
    """What each column was used for. Tables that were read alike share a line."""
    alike = defaultdict(list)
    for table in tables:
        uses = table.uses
        if table.doubt or all(chosen.labels.get(place) != label for place, label in table.labels.items()):
            agrees = "agrees with the folders" if any(place in chosen.labels for place in table.labels) else ""
            uses = {heading: agrees if use.startswith("labels") else use for heading, use in uses.items()}
        lists = f"it lists {table.named_split} images; " if table.named_split and not table.splits else ""
        alike[lists + account(uses)].append(table.source)
    for told, sources in alike.items():
        yield f"{some(sources, 3)}: {told}"


def account(uses: dict[str, str]) -> str:
    by_use = defaultdict(list)
    for heading, use in uses.items():
        by_use[use or "unused"].append(heading or "(no heading)")
    ordered = sorted(by_use, key=lambda use: use == "unused")
    return "; ".join(
        f"{'column' if len(by_use[use]) == 1 else 'columns'} {some(by_use[use], _HEADINGS_SHOWN)}: {use}"
        for use in ordered
    )
