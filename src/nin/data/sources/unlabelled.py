"""Images whose labels are not wanted. A folder's layout then means nothing, so every picture in it counts."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from nin.data.listing import Listing, Part, Skipped
from nin.data.sources import open_source
from nin.data.sources.arrays import read_arrays
from nin.data.sources.masks import find_masks
from nin.data.sources.tree import folder_tree, is_image, zip_tree
from nin.errors import InputError


def open_unlabelled(data: Any) -> Listing:
    """A listing of one split and one class. Of a packed set or a table, it has the training split."""
    if not isinstance(data, (str, os.PathLike)):
        return read_arrays((data, np.zeros(len(data), int)))
    path = Path(data).expanduser()
    if path.is_file() and path.suffix.lower() in (".npy", ".npz") and (array := _only_array(path)) is not None:
        return open_unlabelled(array)
    if listing := _pictures_in(path):
        return listing
    listing = open_source(data)
    part = next(iter(listing.parts.values()))
    unlabelled = Part(np.zeros(len(part.labels), int), part.files, part.stacks)
    return Listing(("",), {"train": unlabelled}, origin=listing.origin, skipped=listing.skipped)


def _only_array(path: Path) -> np.ndarray | None:
    try:
        stored = np.load(path, mmap_mode="r")
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            return stored[stored.files[0]] if len(stored.files) == 1 else None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a sound array of images ({error}).") from None


def _pictures_in(path: Path) -> Listing | None:
    skipped: list[Skipped] = []
    if path.is_dir():
        tree = folder_tree(path, skipped)
    elif path.is_file() and path.suffix.lower() == ".zip":
        tree = zip_tree(path)
    else:
        return None
    images = {place: file for place, file in tree.items() if is_image(file)}
    masks = find_masks(images)
    files = [file for place, file in images.items() if place not in masks]
    if not files:
        return None
    part = Part(np.zeros(len(files), int), files)
    return Listing(("",), {"train": part}, origin=f"{path.resolve()} unlabelled", skipped=skipped)
