"""Recognise DATA by what it holds, and hand it to its reader."""

import os
import posixpath
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nin.console import log
from nin.data.listing import File, Listing, Skipped
from nin.data.named import NAMED_SETS
from nin.data.sources.arrays import read_arrays, read_npz
from nin.data.sources.folders import read_folders
from nin.data.sources.parquet import read_parquet
from nin.data.sources.public_formats import find_packed
from nin.data.sources.tables import TABLE_SUFFIXES, read_table
from nin.data.sources.tree import Tree, disk_file, folder_tree, has_image_suffix, is_image, unpacked_tar, zip_tree
from nin.errors import InputError, some

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_KINDS = "class folders, a zip of them, a CSV of paths and labels, parquet, .npz, or CIFAR, IDX or SVHN files"


def open_source(data: Any) -> Listing:
    """`data` is a path, the name of a set, or arrays."""
    if isinstance(data, Listing):
        return data
    if not isinstance(data, (str, os.PathLike)):
        return read_arrays(data)
    path = Path(data).expanduser()
    if not path.exists() and data in NAMED_SETS:
        from nin.data.download import download

        path = download(str(data))
    if not path.exists() or data == "":
        raise InputError(f"{data} does not exist. Pass a path, or one of the sets {', '.join(NAMED_SETS)}.")
    listing = _read_path(path)
    listing.origin = str(path.resolve())
    return listing


def _read_path(path: Path) -> Listing:
    name = path.name.lower()
    if path.is_dir():
        skipped: list[Skipped] = []
        listing = _read_tree(folder_tree(path, skipped), path, on_disk=True)
        listing.skipped += skipped
        return listing
    if name.endswith(".zip"):
        return _read_tree(zip_tree(path), path, on_disk=False)
    if name.endswith(_TAR_SUFFIXES):
        return _read_path(unpacked_tar(path))
    if name.endswith(".npz"):
        return read_npz(path)
    if name.endswith(".parquet"):
        return read_parquet([disk_file(str(path))])
    if name.endswith(TABLE_SUFFIXES):
        return read_table(disk_file(str(path)), partial(_on_disk, path.parent), lambda: folder_tree(path.parent, []))
    raise InputError(f"{path} is one file, not a data set. Pass a folder or a file that holds {_KINDS}.")


def _on_disk(folder: Path, relative: str) -> File | None:
    path = os.path.normpath(folder / relative)
    return disk_file(path) if os.path.isfile(path) else None  # noqa: PTH113 (it also answers for impossible names)


def _read_tree(tree: Tree, origin: Path, on_disk: bool) -> Listing:
    def having(*suffixes: str) -> Tree:
        return {parts: file for parts, file in tree.items() if parts[-1].lower().endswith(suffixes)}

    others = {parts: file for parts, file in tree.items() if not has_image_suffix(parts[-1])}
    readers: dict[str, Callable[[], Listing]] = find_packed(others)
    images = {parts: file for parts, file in tree.items() if parts not in others or (not readers and is_image(file))}
    if not images and on_disk:
        if parquet := having(".parquet"):
            readers[str(origin)] = partial(read_parquet, list(parquet.values()))
        readers |= {file.name: partial(read_npz, Path(file.name)) for file in having(".npz").values()}
        archives = having(".zip", *_TAR_SUFFIXES).values()
        readers = readers or {file.name: partial(_read_path, Path(file.name)) for file in archives}
    if len(readers) > 1:
        raise InputError(f"{origin} holds several data sets: {some(readers)}. Pass one of them.")
    if readers:
        return next(iter(readers.values()))()
    if not images:
        raise InputError(f"{origin} holds no images. It should hold {_KINDS}.")
    return _read_images(images, having(*TABLE_SUFFIXES), origin)


def _read_images(images: Tree, tables: Tree, origin: Path) -> Listing:
    """Class folders give the labels; where there are none, the folder's one table does."""
    try:
        listing = read_folders(images, origin)
    except InputError:
        if len(tables) != 1:
            raise
        return _read_only_table(images, tables)
    if len(tables) == 1 and len(listing.classes) < 2:
        return _read_only_table(images, tables)
    if near := [file.name for parts, file in tables.items() if len(parts) == 1]:
        log.info(f"The labels are the folders' names. To take them from {some(near)}, pass that file.")
    return listing


def _read_only_table(images: Tree, tables: Tree) -> Listing:
    ((parts, table),) = tables.items()
    return read_table(
        table,
        lambda relative: images.get(tuple(posixpath.normpath(posixpath.join(*parts[:-1], relative)).split("/"))),
        lambda: images,
    )
