"""Arrays from Python, and `.npz` files with Keras's keys."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from natsort import natsorted

from nin.data.listing import SPLITS, Listing, Part, Stack, as_flags, chunk_rows
from nin.data.named import NAMED_SETS, recognise
from nin.data.sources.tree import check_unpacked
from nin.data.sources.words import split_named
from nin.errors import InputError, some

MAX_IMAGE_BYTES = 1 << 30
_ROLES = {"x": 0, "images": 0, "y": 1, "labels": 1}


def read_arrays(data: Any, multi_label: bool = False) -> Listing:
    """`(x, y)`, Keras's `((x, y), (x_test, y_test))`, or a mapping with the keys of an `.npz` file."""
    if isinstance(data, Mapping):
        pairs = {split: (data[x], data[y]) for split, (x, y) in _paired(list(data), "The mapping").items()}
    elif not isinstance(data, (tuple, list)) or len(data) != 2:
        raise InputError(f"Data is a path, a set's name or a pair (images, labels), not a {type(data).__name__}.")
    elif all(isinstance(pair, tuple) and len(pair) == 2 for pair in data):
        pairs = {"train": data[0], "test": data[1]}
    else:
        pairs = {"train": (data[0], data[1])}
    if multi_label:
        return _with_several_labels({split: (Stack.of(_array(x)), y) for split, (x, y) in pairs.items()})
    return from_stacks({split: (Stack.of(_array(x)), _label_array(y)) for split, (x, y) in pairs.items()})


def _array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except ValueError:
        raise InputError("Images passed as arrays must all have one shape. Resize them, or pass a folder.") from None


def _label_array(labels: Any) -> np.ndarray:
    """Among names, NumPy would turn a missing label into the name "None" or "nan"."""
    if isinstance(labels, list) and any(
        isinstance(row, (list, tuple, set)) and len(row) != len(labels[0]) for row in labels
    ):
        raise InputError("The labels are lists of different lengths. For several on an image, pass multi_label=True.")
    array = _array(labels)
    if array.dtype.kind == "O" or (array.dtype.kind == "U" and array is not labels):
        for i, label in enumerate(np.asarray(labels, object).ravel()):
            if label is None or (not isinstance(label, str) and str(label) in ("nan", "<NA>")):
                raise InputError(f"Label {i} is missing ({label}). Give it one, or leave that image out.")
    return array


def read_npz(path: Path, multi_label: bool = False) -> Listing:
    with _archive(path) as archive:
        check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        pairs = _paired([name.removesuffix(".npy") for name in archive.namelist()], path)
    stacks = {split: (_npy(path, x), _npy(path, y)) for split, (x, y) in pairs.items()}
    for images, labels in stacks.values():
        if labels.shape[0] != images.shape[0] or math.prod(labels.shape) * labels.dtype.itemsize > MAX_IMAGE_BYTES:
            raise InputError(f"{path} has images of shape {images.shape} but labels of shape {labels.shape}.")
    labelled = {split: (x, np.concatenate(list(y.chunks()))) for split, (x, y) in stacks.items()}
    return _with_several_labels(labelled) if multi_label else from_stacks(labelled)


def _with_several_labels(pairs: Mapping[str, tuple[Stack, Any]]) -> Listing:
    """Labels are rows of 0 and 1, with a column for each label, or for each image a list of names or numbers."""
    lists, columns = {}, set[Any]()
    for split, (images, labels) in pairs.items():
        if len(labels) != images.shape[0]:
            raise InputError(f"{images.shape[0]:,} images need a row of labels each, but there are {len(labels):,}.")
        if (flags := _as_matrix(labels)) is not None:
            names = np.array(getattr(labels, "columns", range(flags.shape[1])))
            lists[split], columns = [names[row].tolist() for row in flags], columns | set(names.tolist())
        else:
            rows = ([row] if np.isscalar(row) or row is None else list(row) for row in labels)
            lists[split] = [_label_array(row).tolist() for row in rows]
    values = natsorted(columns | {value for rows in lists.values() for row in rows for value in row})
    number = {value: i for i, value in enumerate(values)}
    parts = {}
    for split in (split for split in SPLITS if split in pairs):
        flags = as_flags([[number[value] for value in row] for row in lists[split]], len(values))
        parts[split] = Part(flags, stacks=[_channels_last(pairs[split][0])])
    return Listing(tuple(map(str, values)), parts, numbered=all(isinstance(value, int) for value in values))


def _as_matrix(labels: Any) -> np.ndarray | None:
    if isinstance(labels, (list, tuple)) and len({np.shape(row) for row in labels}) > 1:
        return None
    array = _array(labels)
    is_matrix = array.ndim == 2 and array.dtype.kind in "biuf" and np.isin(array, (0, 1)).all()
    return array.astype(bool) if is_matrix else None


def _paired(keys: list[str], origin: object) -> dict[str, tuple[str, str]]:
    """The keys of each split's images and labels: `x_train` and `y_train`, `val_images`, or plain `x` and `y`."""
    found = {}
    for key in keys:
        words = str(key).casefold().split("_")
        roles, rest = [_ROLES[w] for w in words if w in _ROLES], [w for w in words if w not in _ROLES]
        if len(roles) == 1 and (split := split_named(" ".join(rest)) if rest else "train"):
            found[split, roles[0]] = key
    pairs = {s: (found[s, 0], found[s, 1]) for s in SPLITS if (s, 0) in found and (s, 1) in found}
    if not pairs or (("train", 0) in found) != (("train", 1) in found):
        raise InputError(f"{origin} needs arrays named x_train and y_train; it has {some(keys) or 'none'}.")
    return pairs


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser raise many kinds
        raise InputError(f"{path} is not a sound .npz file ({error}).") from None


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)


def _npy(path: Path, key: str) -> Stack:
    with _archive(path) as archive, archive.open(f"{key}.npy") as stream:
        shape, fortran, dtype = _header(stream)
        if dtype.hasobject or not shape or min(shape) < 1 or not dtype.itemsize:
            raise ValueError(f"{key} is empty or holds Python objects; save plain arrays")
        row_bytes, step = math.prod(shape[1:]) * dtype.itemsize, shape[0] if fortran else chunk_rows(shape, dtype)
        if row_bytes * shape[0] != archive.getinfo(f"{key}.npy").file_size - stream.tell():
            raise ValueError(f"{key} is not as long as its header says")
        if row_bytes * min(step, shape[0]) > MAX_IMAGE_BYTES:
            raise ValueError(f"{key} would need more than the limit of {MAX_IMAGE_BYTES >> 30} GiB at once")

    def chunks() -> Iterator[np.ndarray]:
        with _archive(path) as archive, archive.open(f"{key}.npy") as stream:
            _header(stream)
            for start in range(0, shape[0], step):
                rows = min(step, shape[0] - start)
                values = np.frombuffer(stream.read(rows * row_bytes), dtype)
                yield values.reshape((rows, *shape[1:]), order="F" if fortran else "C")

    return Stack(shape, dtype, chunks)


def from_stacks(pairs: dict[str, tuple[Stack, np.ndarray]]) -> Listing:
    stacks = {split: _channels_last(images) for split, (images, _) in pairs.items()}
    labels = {split: _labels(y, images.shape[0]) for split, (images, y) in pairs.items()}
    numbered = all(y.dtype.kind in "iu" for y in labels.values())
    values = natsorted(
        {value for y in labels.values() for value in np.unique(y if numbered else y.astype(str)).tolist()}
    )
    values = sorted(values) if numbered else values
    number = {str(value): i for i, value in enumerate(values)}
    parts = {}
    for split in SPLITS:
        if split in pairs:
            distinct, places = np.unique(labels[split], return_inverse=True)
            parts[split] = Part(np.array([number[str(v)] for v in distinct])[places], stacks=[stacks[split]])
    name = recognise(stacks.get("test") or stacks.get("train"))
    if name and values == list(range(len(NAMED_SETS[name].classes))):
        return Listing(NAMED_SETS[name].classes, parts, name, numbered=True)
    return Listing(tuple(number), parts, numbered=numbered)


def _channels_last(stack: Stack) -> Stack:
    shape = stack.shape
    if len(shape) not in (3, 4) or not all(shape) or stack.dtype.kind not in "biuf":
        raise InputError(
            f"Images must be numbers of shape count x height x width (x channels), not {stack.dtype} of shape {shape}."
        )
    if len(shape) == 3:
        return Stack((*shape, 1), stack.dtype, lambda: (chunk[..., None] for chunk in stack.chunks()))
    if shape[1] in (1, 3, 4) and shape[3] > 4:
        moved = (shape[0], *shape[2:], shape[1])
        return Stack(moved, stack.dtype, lambda: (chunk.transpose(0, 2, 3, 1) for chunk in stack.chunks()))
    return stack


def _labels(y: np.ndarray, count: int) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.shape != (count,):
        several = " For several labels on an image, add --multi-label." if y.shape[:1] == (count,) else ""
        raise InputError(f"{count:,} images need one label each, but the labels have shape {y.shape}.{several}")
    if y.dtype.kind != "f":
        return y if y.dtype.kind in "iu" else y.astype(str)
    if not np.isfinite(y).all() or (y != y.round()).any():
        raise InputError("Labels must be whole numbers or names, and some are fractions or missing.")
    return y.astype(np.int64)
