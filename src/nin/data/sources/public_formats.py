"""The public sets' own formats: CIFAR (binary or pickled), IDX and SVHN's MATLAB files."""

import gzip
import io
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from nin.data.listing import File, Listing, Part, Stack
from nin.data.named import NAMED_SETS
from nin.data.reading import Reading
from nin.data.sources.arrays import from_stacks
from nin.data.sources.safe_pickle import text, unpickle
from nin.data.sources.tree import Tree
from nin.errors import InputError

MAX_BYTES = 4 << 30  # of one array, which these formats need in memory
_CIFAR_PIXELS = 3 * 32 * 32
_IDX = re.compile(r"(?:.*[-_])?(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(?:\.gz)?")

Folder = dict[str, File]


def find_packed(tree: Tree, reading: Reading) -> dict[str, Callable[[], Listing]]:
    """A reader for each set in the tree, by the name of its folder. Two forms of one CIFAR set count once."""
    folders: dict[tuple[str, ...], Folder] = defaultdict(dict)
    for parts, file in tree.items():
        folders[parts[:-1]][parts[-1]] = file
    found: dict[object, tuple[File, Callable[[], Listing]]] = {}
    for key, folder in folders.items():
        for name, file in folder.items():
            if re.fullmatch(r"(data_batch_\d+|test_batch)(\.bin)?", name):
                found.setdefault("cifar10", (file, partial(_read_cifar10, folder)))
            elif name in ("train.bin", "test.bin") or (name in ("train", "test") and "meta" in folder):
                found.setdefault("cifar100", (file, partial(_read_cifar100, folder)))
            elif _IDX.fullmatch(name):
                found[key, "idx"] = file, partial(_read_idx, folder, reading)
            elif name in ("train_32x32.mat", "test_32x32.mat"):
                found[key, "svhn"] = file, partial(_read_svhn, folder)
    return {str(Path(file.name).parent): reader for file, reader in found.values()}


@contextmanager
def _reading(file: File, kind: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, IndexError, TypeError, OverflowError, EOFError, OSError, zlib.error) as error:
        raise InputError(f"{file.name} is not a sound {kind} file ({error}). Fetch it again.") from None


def _read_cifar10(folder: Folder) -> Listing:
    suffix = ".bin" if {"data_batch_1.bin", "test_batch.bin"} & set(folder) else ""
    batches = sorted(name for name in folder if re.fullmatch(r"data_batch_\d+" + suffix, name))
    files = {"train": batches, "test": ["test_batch" + suffix]}
    return _read_cifar(folder, "cifar10", files, 1, "", ("batches.meta.txt", "batches.meta"))


def _read_cifar100(folder: Folder) -> Listing:
    suffix = ".bin" if {"train.bin", "test.bin"} & set(folder) else ""
    files = {split: [split + suffix] for split in ("train", "test")}
    return _read_cifar(folder, "cifar100", files, 2, "fine_", ("fine_label_names.txt", "meta"))


def _read_cifar(
    folder: Folder, name: str, files: dict[str, list[str]], label_bytes: int, prefix: str, meta: tuple[str, str]
) -> Listing:
    classes = NAMED_SETS[name].classes
    if names := folder.get(meta[0]) or folder.get(meta[1]):
        with _reading(names, "CIFAR"):
            if meta[0] in folder:
                classes = tuple(filter(None, map(str.strip, names.read().decode("utf-8-sig").splitlines())))
            else:
                classes = tuple(map(text, unpickle(names.read())[prefix + "label_names"]))
            if len(set(classes)) < len(classes):
                raise ValueError("a class is named twice")
    parts = {}
    for split, wanted in files.items():
        batches = [_cifar_batch(folder[n], label_bytes, prefix, len(classes)) for n in wanted if n in folder]
        if batches:
            parts[split] = Part(np.concatenate([y for _, y in batches]), stacks=[Stack.of(x) for x, _ in batches])
    return Listing(classes, parts, name, numbered=True)


def _cifar_batch(file: File, label_bytes: int, prefix: str, classes: int) -> tuple[np.ndarray, np.ndarray]:
    with _reading(file, "CIFAR"):
        content = file.read()
        if file.name.endswith(".bin"):
            if not content or len(content) % (label_bytes + _CIFAR_PIXELS):
                raise ValueError(f"its {len(content):,} bytes are not a whole number of images")
            records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _CIFAR_PIXELS)
            pixels, labels = records[:, label_bytes:], records[:, label_bytes - 1].astype(np.int64)
        else:
            fields = unpickle(content)
            pixels = np.frombuffer(fields["data"], np.uint8).reshape(-1, _CIFAR_PIXELS)
            labels = np.fromiter(fields[prefix + "labels"], np.int64)
        if len(labels) != len(pixels) or not 0 <= labels.min() <= labels.max() < classes:
            raise ValueError(f"it does not give each image a label under {classes}")
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def _read_idx(folder: Folder, reading: Reading) -> Listing:
    files: dict[str, Folder] = defaultdict(dict)
    for name, file in folder.items():
        if match := _IDX.fullmatch(name):
            earlier = files["train" if match[1] == "train" else "test"].setdefault(match[2], file)
            if earlier.name.removesuffix(".gz") != file.name.removesuffix(".gz"):
                raise InputError(f"{earlier.name} and {name} belong to two sets. Give each set a folder of its own.")
    for pair in files.values():
        for kind in {"images", "labels"} - set(pair):
            raise InputError(f"{next(iter(pair.values())).name} has no IDX file of {kind} beside it.")
    pairs = {}
    for split, pair in files.items():
        images = _idx(pair["images"])
        if Path(pair["images"].name).name.startswith("emnist") and images.ndim == 3 and not reading.first_release:
            images = images.transpose(0, 2, 1)  # EMNIST stores columns, where the others store rows
        pairs[split] = Stack.of(images), _idx(pair["labels"])
    return from_stacks(pairs)


def _idx(file: File) -> np.ndarray:
    with _reading(file, "IDX"):
        raw = io.BytesIO(file.read())
        stream = gzip.GzipFile(fileobj=raw) if file.name.endswith(".gz") else raw
        magic = stream.read(4)
        if magic[:3] != b"\0\0\x08" or not 1 <= magic[3] <= 4:
            raise ValueError("it does not start as an array of bytes does")
        shape = np.frombuffer(stream.read(4 * magic[3]), ">u4").tolist()
        size = math.prod(shape)
        if size > MAX_BYTES:
            raise ValueError(f"it claims more than the limit of {MAX_BYTES >> 30} GiB")
        content = bytearray()  # grown as the bytes arrive, since the header may lie
        while len(content) <= size and (piece := stream.read(1 << 24)):
            content += piece
        if len(content) != size or len(shape) != magic[3]:
            raise ValueError(f"its length is not the {size:,} bytes that its header gives")
        return np.frombuffer(content, np.uint8).reshape(shape)


def _read_svhn(folder: Folder) -> Listing:
    """`extra` joins the training split, as a stack of its own."""
    parts = {}
    for split, names in (("train", ("train", "extra")), ("test", ("test",))):
        arrays = [_svhn(folder[f"{name}_32x32.mat"]) for name in names if f"{name}_32x32.mat" in folder]
        if arrays:
            parts[split] = Part(np.concatenate([y for _, y in arrays]), stacks=[Stack.of(x) for x, _ in arrays])
    return Listing(NAMED_SETS["svhn"].classes, parts, "svhn", numbered=True)


def _svhn(file: File) -> tuple[np.ndarray, np.ndarray]:
    import scipy.io

    with _reading(file, "SVHN"):
        source = file.name if Path(file.name).is_file() else io.BytesIO(file.read())  # `extra` is too large to `read`
        try:
            declared = {name: (shape, kind) for name, shape, kind in scipy.io.whosmat(source)}
            (shape, kind), (label_shape, _) = declared["X"], declared["y"]
            if len(shape) != 4 or kind != "uint8" or math.prod(label_shape) != shape[3]:
                raise ValueError("X is not bytes of height x width x channels x images, with a label each in y")
            if math.prod(shape) > MAX_BYTES:
                raise ValueError(f"it claims more than the limit of {MAX_BYTES >> 30} GiB")
            arrays = scipy.io.loadmat(source, variable_names=["X", "y"])
        except (scipy.io.matlab.MatReadError, NotImplementedError) as error:
            raise ValueError(str(error)) from None
        return arrays["X"].transpose(3, 0, 1, 2), arrays["y"].ravel().astype(np.int64) % 10
