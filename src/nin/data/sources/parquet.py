"""Hugging Face parquet files: an image column, other columns as in a table, and the split in the file's path."""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from nin.data.listing import File, Listing, Sample, Skipped
from nin.data.reading import NO_GROUPS, Reading
from nin.data.sources import words
from nin.data.sources.choose import account
from nin.data.sources.columns import Column, Roles, Setting, assign_roles
from nin.data.sources.table_file import as_cell
from nin.data.sources.tree import Place, Tree, check_unpacked
from nin.errors import ImageError, InputError, LayoutError, Way, some


def _pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError("Reading parquet needs pyarrow. Install it with: pip install pyarrow") from None
    return pyarrow


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    pyarrow = _pyarrow()
    try:
        with pyarrow.parquet.ParquetFile(file.name) as table:
            yield table
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise InputError(f"{file.name} is not a readable parquet file: {error}") from None


def count_images(files: Tree) -> int:
    """The rows of those files that hold images."""
    count = 0
    for file in files.values():
        with _opened(file) as table:
            if _image_columns(table.schema_arrow):
                count += table.metadata.num_rows
    return count


def read_parquet(files: Tree, reading: Reading) -> Listing:
    """Each file's place begins with the name of the folder that was passed, which may be that of a split."""
    if reading.label_pattern or reading.group_pattern:
        raise InputError("Images in parquet files have no paths for a pattern. Name a column: --labels or --groups.")
    if not reading.first_release:
        _check_one_configuration(files)
    pyarrow = _pyarrow()
    lock = threading.Lock()

    @lru_cache(2)
    def row_group(path: str, column: str, group: int) -> Any:
        with pyarrow.parquet.ParquetFile(path) as table:
            return table.read_row_group(group, [column]).column(0)

    def read(path: str, column: str, group: int, row: int) -> bytes:
        try:
            with lock:
                content = (row_group(path, column, group)[row].as_py() or {}).get("bytes")
        except (pyarrow.ArrowException, OSError) as error:
            raise ImageError(f"its row group is damaged: {error}") from None
        if content is None:
            raise ImageError("its bytes are not in the file")
        return content

    images, named_splits, cells = list[File](), list[str](), defaultdict[str, list[str]](list)
    for place, file in files.items():
        with _opened(file) as table:
            groups = [table.metadata.row_group(i) for i in range(table.num_row_groups)]
            check_unpacked(file.name, sum(group.total_byte_size for group in groups))
            image_column, class_names = _image_column(table.schema_arrow, file), _class_names(table.schema_arrow)
            for heading, column in _plain_columns(table, class_names, file):
                cells[heading] += [""] * (len(images) - len(cells[heading])) + column
        rows = [(i, row) for i, group in enumerate(groups) for row in range(group.num_rows)]
        for i, row in enumerate(rows):
            images.append(File(f"{file.name}#{i}", f"{file.stamp} {i}", partial(read, file.name, image_column, *row)))
        named_splits += [_split(place, file, len(files) == 1, reading)] * len(rows)
    columns = [Column(heading, column + [""] * (len(images) - len(column))) for heading, column in cells.items()]
    name = some((file.name for file in files.values()), 2)
    roles = _roles(columns, list(class_names), name, len(images), reading)

    samples, skipped = [], []
    for i, image in enumerate(images):
        if roles.labels[i] in ("", "-1"):
            skipped.append(Skipped(image.name, "it has no label"))
            continue
        split = _at(roles.splits, i) if roles.splits and named_splits[i] == "train" else named_splits[i]
        samples.append(Sample(image, roles.labels[i], split, _at(roles.groups, i), _at(roles.folds, i)))
    if not samples:
        raise InputError(f"No row of {name} has a label.")
    listing = Listing.of(samples, skipped, bool(reading.multi_label))
    uses = {image_column: "images"} | {column.heading: roles.uses.get(column.heading, "") for column in columns}
    listing.notes = [f"Parquet: {account(uses)}"]
    return listing


def _at(cells: Sequence[str], i: int) -> str:
    return cells[i] if cells else ""


def _roles(columns: list[Column], class_labels: list[str], name: str, count: int, reading: Reading) -> Roles:
    """A column called `label` comes first, and then the one that Hugging Face marks as classes."""
    headings = [column.heading for column in columns]
    usual = [heading for heading in ("label", "labels", "fine_label") if heading in headings]
    if not reading.labels and (usual or len(class_labels) == 1):
        reading = reading.replace(labels=(usual or class_labels)[0])
    roles = assign_roles(columns, Setting(name=name, numbers=range(count), reading=reading))
    if roles.doubt:
        raise roles.doubt
    if not roles.labels:
        raise InputError(f"{name} has no column {reading.labels or 'of labels'}; it has {some(headings, 30)}.")
    if reading.groups not in (None, NO_GROUPS) and not roles.groups:
        raise InputError(f"{name} has no column {reading.groups}; it has {some(headings, 30)}.")
    return roles


def _image_columns(schema: Any) -> list[str]:
    return [field.name for field in schema if str(field.type).startswith("struct") and "bytes:" in str(field.type)]


def _image_column(schema: Any, file: File) -> str:
    found = [name for name in _image_columns(schema) if not words.mentions_masks(name)]
    if len(found) != 1:
        raise InputError(f"{file.name} needs one image column and one label column; it has {some(schema.names)}.")
    return found[0]


def _class_names(schema: Any) -> dict[str, list[str]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    inner = {heading: _element(feature) for heading, feature in features.items()}
    return {
        heading: feature.get("names", [])
        for heading, feature in inner.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _element(feature: Any) -> Any:
    """What a list holds, or else the feature itself."""
    if isinstance(feature, list) and feature:
        return feature[0]
    return feature.get("feature", feature) if isinstance(feature, dict) else feature


def _named(value: Any, names: list[str], where: str) -> Any:
    if isinstance(value, list):
        return [_named(item, names, where) for item in value]
    if value in (None, -1):
        return None
    if value not in range(len(names)):
        raise InputError(f"{where} has the label {value!r}, beyond its {len(names)} classes.")
    return names[value]


def _plain_columns(table: Any, class_names: dict[str, list[str]], file: File) -> Iterator[tuple[str, list[str]]]:
    """The columns of text and numbers, with class numbers as names. Others, such as embeddings, stay unread."""
    for field in table.schema_arrow:
        is_list_of_labels = field.name in (*class_names, "label", "labels") or "string" in str(field.type)
        is_bulky = re.search("struct|binary", str(field.type)) or ("list" in str(field.type) and not is_list_of_labels)
        if field.name in _image_columns(table.schema_arrow):
            continue
        if is_bulky:
            yield field.name, []
            continue
        values = table.read([field.name]).column(0).to_pylist()
        if names := class_names.get(field.name):
            values = [_named(value, names, f"Row {i} of {file.name}") for i, value in enumerate(values)]
        yield field.name, list(map(as_cell, values))


def _split(place: Place, file: File, alone: bool, reading: Reading) -> str:
    """As Hugging Face finds it: a word of the file's name, or else of a folder's."""
    name = words.stem(place[-1])
    if reading.first_release:
        known = (word for word in (*re.split("[-_.]", name), place[-2]) if not word.startswith("eval"))
        return next(filter(None, map(words.split_named, known)), "train")
    found = [words.split_mentioned(part) for part in (name, *reversed(place[1:-1]))]
    split = next(filter(None, [*found, words.split_named(place[0].removeprefix("partial-"))]), None)
    if split is None and not alone and re.fullmatch(r"(?!data-).+-\d+-of-\d+.*", name):
        raise LayoutError(
            f"{file.name} belongs to a split other than train, validation or test.",
            [Way("To do without it", ["--exclude", f"{name.partition('-')[0]}-*"])],
        )
    return split or "train"


def _check_one_configuration(files: Tree) -> None:
    """Folders that name neither a split nor a shard hold versions of the set, which share their images."""
    configurations = {}
    for place in files:
        folders = place[1:-1]
        own = tuple(name for name in folders if not words.splits_mentioned(name) and not _is_shard(name))
        configurations[own] = folders[: folders.index(own[-1]) + 1] if own else ()
    if len(configurations) > 1:
        paths = ["/".join(folders) for folders in configurations.values() if folders]
        raise LayoutError(
            f"The parquet files are of several configurations: {some(paths)}. Pass one of them.",
            [Way(f"For {path}", inside=path) for path in paths[:4]],
        )


def _is_shard(name: str) -> bool:
    return name.isdecimal() or "=" in name or words.is_shard(name)
