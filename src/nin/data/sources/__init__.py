"""Recognise DATA by what it holds, gather its evidence, and hand that to `choose`."""

import os
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nin.data.listing import File, Listing, Skipped
from nin.data.named import NAMED_SETS
from nin.data.reading import NO_GROUPS, Reading
from nin.data.sources import words
from nin.data.sources.arrays import read_arrays, read_npz
from nin.data.sources.choose import Evidence, choose
from nin.data.sources.finder import Finder
from nin.data.sources.folders import propose_folders
from nin.data.sources.masks import find_masks
from nin.data.sources.parquet import count_images, read_parquet
from nin.data.sources.public_formats import find_packed
from nin.data.sources.table_file import TABLE_SUFFIXES
from nin.data.sources.tables import propose_table, propose_tables
from nin.data.sources.tree import Tree, disk_file, folder_tree, has_image_suffix, is_image, unpacked_tar, zip_tree
from nin.errors import InputError, LayoutError, Way, some

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".json", ".mat")
_KINDS = "class folders, a zip of them, a table of paths and labels, parquet, .npz, or CIFAR, IDX or SVHN files"
_ILLUSTRATIONS = 12  # so few loose images beside a packed set only show what it holds
_AS_IT_COMES = Reading()


def open_source(data: Any, reading: Reading = _AS_IT_COMES, classes: Collection[str] = ()) -> Listing:
    """`data` is a path, the name of a set, or arrays. Folders that are named for `classes` are class folders."""
    if isinstance(data, Listing):
        return data
    if not isinstance(data, (str, os.PathLike)):
        return replace(_without_options(read_arrays(data, bool(reading.multi_label)), reading), reading=reading)
    path = Path(data).expanduser()
    if not path.exists() and data in NAMED_SETS:
        from nin.data.download import download

        path = download(str(data))
    if not path.exists() or data == "":
        raise InputError(f"{data} does not exist. Pass a path, or one of the sets {', '.join(NAMED_SETS)}.")
    try:
        listing = _read_path(path, reading, classes)
    except LayoutError as error:
        error.data, error.command = os.fspath(data), ["nin", "inspect", os.fspath(data), *reading.arguments()]
        raise
    listing.origin, listing.reading = str(path.resolve()), reading
    return listing


def _read_path(path: Path, reading: Reading, classes: Collection[str]) -> Listing:
    name = path.name.lower()
    if path.is_dir():
        skipped: list[Skipped] = []
        listing = _read_tree(folder_tree(path, skipped), path, reading, classes)
        listing.skipped += skipped
        return listing
    if name.endswith(".zip"):
        return _read_tree(zip_tree(path), path, reading, classes)
    if name.endswith(_TAR_SUFFIXES):
        return _read_path(unpacked_tar(path), reading, classes)
    if name.endswith(".npz"):
        return _without_options(read_npz(path, bool(reading.multi_label)), reading)
    if name.endswith(".parquet"):
        return read_parquet({(path.parent.name, path.name): disk_file(str(path))}, reading)
    if name.endswith(TABLE_SUFFIXES):
        return _read_table(path, reading, classes)
    raise InputError(f"{path} is one file, not a data set. Pass a folder or a file that holds {_KINDS}.")


def _without_options(listing: Listing, reading: Reading) -> Listing:
    if reading.groups == NO_GROUPS:
        reading = reading.replace(groups=None)
    if given := list(reading.replace(exclude=(), multi_label=None).arguments()):
        raise InputError(f"This data is arrays with their labels, so it has no columns or paths for {given[0]}.")
    return listing


def _read_table(path: Path, reading: Reading, classes: Collection[str]) -> Listing:
    def lookup(relative: str) -> File | None:
        whole = os.path.normpath(path.parent / relative)
        return disk_file(whole) if os.path.isfile(whole) else None  # noqa: PTH113 (it answers for impossible names too)

    def scan() -> Tree:
        images = {place: file for place, file in folder_tree(path.parent, []).items() if has_image_suffix(place[-1])}
        return _without(images, find_masks(images))

    finder = Finder(lookup, scan, reading.excluding)
    table = propose_table(disk_file(str(path)), (path.name,), finder, reading)
    pictures = {place: finder.files[place] for place in table.listed}
    if not pictures:
        raise InputError(f"--exclude leaves none of the images of {path}.")
    evidence = Evidence(
        origin=path,
        reading=reading,
        pictures=pictures,
        folders=propose_folders(pictures, path, classes),
        tables=[table],
        table_is_data=True,
        count_all=lambda: len(finder.pictures),
    )
    listing = choose(evidence)
    if reading.exclude:
        listing.notes.append(f"--exclude leaves out {table.excluded:,} row(s)")
    return listing


def _read_tree(whole: Tree, origin: Path, reading: Reading, classes: Collection[str]) -> Listing:
    globs = {place: glob for place in whole if (glob := reading.excluding(place))} if reading.exclude else {}
    runs = {place[:-1] for place in whole if place[-1] == "metrics.jsonl" and (*place[:-1], "settings.json") in whole}
    tree = {place: file for place, file in whole.items() if place not in globs and place[:-1] not in runs}
    others = {place: file for place, file in tree.items() if not has_image_suffix(place[-1])}
    packed = find_packed(others, reading)
    images = {place: file for place, file in tree.items() if place not in others or (not packed and is_image(file))}
    readers = {name: partial(_read_packed, read, reading) for name, read in packed.items()}
    if not readers and origin.is_dir():
        readers = _containers(others, images, origin, reading, classes)
    if len(readers) > 1:
        first = os.path.relpath(next(iter(readers)), origin)
        ways = [Way("For the first", inside=first)] if origin.is_dir() else []
        raise LayoutError(f"{origin} holds several data sets: {some(readers)}. Pass one of them.", ways)
    if readers:
        listing = next(iter(readers.values()))()
        listing.skipped += [Skipped(file.name, "it lies beside a packed set") for file in images.values()]
    elif images:
        excluded = {place: whole[place] for place in globs if has_image_suffix(place[-1])}
        listing = _read_images(images, excluded, _without(others, images), origin, reading, classes)
    else:
        after = " that --exclude leaves" if globs else ""
        raise InputError(f"{origin} holds no images{after}. It should hold {_KINDS}.")
    counts = Counter(globs.values())
    listing.notes += [f"--exclude {glob} leaves out {counts[glob]:,} file(s)" for glob in reading.exclude]
    return listing


def _read_packed(read: Callable[[], Listing], reading: Reading) -> Listing:
    if reading.multi_label:
        raise InputError("The images of this set have one label each. Leave --multi-label out.")
    return _without_options(read(), reading)


def _containers(
    files: Tree, images: Tree, origin: Path, reading: Reading, classes: Collection[str]
) -> dict[str, partial[Listing]]:
    """A reader for each file, or family of parquet files, that holds a data set."""
    readers = {}
    if (parquet := _having(files, ".parquet")) and (not images or count_images(parquet) > len(images)):
        below = {(origin.resolve().name, *place): file for place, file in parquet.items()}
        readers[str(origin)] = partial(read_parquet, below, reading)
    packs = {}
    if not images or (not readers and _are_illustrations(images, files)):
        packs = _having(files, ".npz")
    if not images and not readers and not packs:
        packs = _having(files, ".zip", *_TAR_SUFFIXES)
    readers |= {file.name: partial(_read_path, Path(file.name), reading, classes) for file in packs.values()}
    return readers


def _are_illustrations(images: Tree, files: Tree) -> bool:
    has_labels = len({place[:-1] for place in images}) > 1 or _having(files, ".csv", ".tsv")
    return len(images) <= _ILLUSTRATIONS and not has_labels


def _read_images(
    images: Tree, excluded: Tree, others: Tree, origin: Path, reading: Reading, classes: Collection[str]
) -> Listing:
    masks = set() if reading.first_release else find_masks(images)
    pictures = _without(images, masks) if masks else images
    folders = propose_folders(pictures, origin, classes, has_masks=bool(masks))
    tables = _having(others, *TABLE_SUFFIXES)
    if reading.first_release and len(folders.classes) > 1:
        folders.doubt, tables = None, {}
    notes, proposals = list[str](), []
    if others:
        stems = {words.stem(place[-1]) for place in images}  # a file named like an image is about that one alone
        nameable = pictures | excluded
        finder = Finder(lambda path: nameable.get(tuple(path.split("/"))), lambda: nameable, excluded.__contains__)
        tables = {place: file for place, file in tables.items() if words.stem(place[-1]) not in stems}
        proposals = propose_tables(tables, finder, reading, folders.classes, notes)
        if unread := ["/".join(p) for p in _having(others, *_UNREAD_SUFFIXES) if words.stem(p[-1]) not in stems]:
            notes.append(f"Not read: {some(unread, 3)}. To use labels, splits or groups from there, save them as CSV")
    evidence = Evidence(
        origin=origin,
        reading=reading,
        pictures=pictures,
        folders=folders,
        tables=proposals,
        classes_are_known=folders.classes <= set(classes),
        count_all=pictures.__len__,
    )
    try:
        listing = choose(evidence)
    except LayoutError as error:
        also = [f"{len(masks):,} of the files are masks", *notes] if masks else notes
        raise LayoutError(" ".join([error.seen, *(f"{note}." for note in also)]), error.ways) from None
    listing.notes += notes
    listing.skipped += [Skipped(images[place].name, "it is a mask, and not a picture") for place in sorted(masks)]
    return listing


def _having(tree: Tree, *suffixes: str) -> Tree:
    return {place: file for place, file in tree.items() if place[-1].lower().endswith(suffixes)}


def _without(tree: Tree, unwanted: Collection[tuple[str, ...]]) -> Tree:
    return {place: file for place, file in tree.items() if place not in unwanted}
