"""The uint8 store: every image of a split decoded once, at the model's size, into one array.

Files are decoded into the cache, and only those that changed are decoded again. A store too large for memory to
hold is a memory-mapped file.
"""

import math
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from filelock import FileLock

from nin.console import progress
from nin.data.images.decode import Decoded, Size, decode
from nin.data.images.depth import Levels, array_range, levels_of, to_uint8
from nin.data.images.sketches import WAVES, sketched
from nin.data.images.tones import Ink, Tones, misfit
from nin.data.listing import File, Stack
from nin.errors import ImageError, InputError
from nin.files import cache_folder, write_whole
from nin.parallel import batched, mapped_if_slow

MEMORY_BYTES = 1 << 28  # arrays larger than this go to a mapped file
_CHECKED_BYTES = 1 << 25  # up to here, checking a store when it is opened costs less than waiting for the disk
_BATCH_BYTES = 1 << 20
_LAYOUT = 3  # raise it when the decoder's output or the index changes
_UNUSED_DAYS = 30

FACTS = np.dtype(
    [
        ("key", "u8"),  # fingerprint of the file's bytes, or of the array as it was given
        ("look", "u8"),  # fingerprint of the stored pixels
        ("size", "i4", 2),  # of the upright original
        ("levels", "f8", len(Levels._fields)),  # NaN for an image of 8 bits
        ("ink", "u1"),
        ("loss", "u2"),
        ("colour", "?"),
        ("sketch", "f2", WAVES**2),
    ]
)
_OF_THE_FILE = ["key", "look", "size", "levels", "ink", "loss"]  # the others are worked out from the stored pixels
_NO_LEVELS = (np.nan,) * len(Levels._fields)


class Store(NamedTuple):
    pixels: np.ndarray  # a row for each image that could be read
    facts: np.ndarray  # of FACTS, row by row
    failures: dict[int, str]  # why the others could not, by their place in the list of files


class _Index(msgspec.Struct):
    file: str
    tones: Tones
    stamps: bytes
    facts: bytes
    failures: dict[int, str]


def is_deep(facts: np.ndarray) -> np.ndarray:
    return ~np.isnan(facts["levels"][:, 0])


def misfits(store: Store, tones: Tones) -> dict[int, str]:
    """The rows that these tones spoil, and why."""
    deep, inks = is_deep(store.facts), store.facts["ink"]
    reasons = {
        row: misfit(Levels(*store.facts["levels"][row]) if deep[row] else None, inks[row], tones)
        for row in np.flatnonzero(deep | (inks != Ink.OPAQUE)).tolist()
    }
    return {row: reason for row, reason in reasons.items() if reason}


def store_files(files: Sequence[File], place: str, size: Size, tones: Tones | None, rough: bool = False) -> Store:
    """`place` names the source and the split, whose entry in the cache this brings up to date.

    A first pass, which is only after the images' levels and ink, gives no `tones`, and takes those of the entry.
    With `rough`, an entry of rough pixels will do, unless the cache has the exact ones.
    """
    root = cache_folder("stores")
    entry = root / xxhash.xxh3_64_hexdigest(os.fsencode(f"{_LAYOUT} {place} {size}"))
    rough = rough and not entry.exists()
    if rough:
        entry = entry.with_name(f"{entry.name}-rough")
    identities = (os.fsencode(file.stamp) for file in files)
    stamps = np.fromiter(map(xxhash.xxh3_64_intdigest, identities), np.uint64, len(files))
    with FileLock(entry.with_suffix(".lock")):
        entry.mkdir(exist_ok=True)
        entry.touch()
        index, old = _open_entry(entry, size)
        wanted = tones or index.tones
        old_stamps = np.delete(np.frombuffer(index.stamps, np.uint64), list(old.failures))
        usable = ~is_deep(old.facts) | (wanted.value_range == index.tones.value_range)
        usable &= (old.facts["ink"] == Ink.OPAQUE) | (wanted.backdrop == index.tones.backdrop)
        unchanged = index.stamps == stamps.tobytes() and usable.all()
        if unchanged and not any(_is_readable(files[i], size) for i in old.failures):
            return old
        _evict_unused(root)
        rows = dict(zip(old_stamps[usable].tolist(), np.flatnonzero(usable).tolist(), strict=True))
        target = entry / f"{secrets.token_hex(4)}.u8"  # a new name, since a running job may have the old file mapped
        try:
            decoder = partial(decode, size=size, tones=wanted, rough=rough)
            facts, failures = _decode_into(target, files, [rows.get(s) for s in stamps.tolist()], old, decoder, size)
            index = _Index(target.name, wanted, stamps.tobytes(), facts.tobytes(), failures)
            write_whole(entry / "index", msgspec.msgpack.encode(index))
        except BaseException:
            target.unlink(missing_ok=True)
            raise
        for stale in set(entry.iterdir()) - {target, entry / "index"}:
            with suppress(OSError):  # Windows keeps a file that is mapped
                stale.unlink()
        return _mapped(entry, index, size)


def _is_readable(file: File, size: Size) -> bool:
    """A file that failed may only have been out of reach, as when its folder was being renamed."""
    try:
        decode(file.read(), size)
    except ImageError:
        return False
    return True


def _open_entry(entry: Path, size: Size) -> tuple[_Index, Store]:
    """The cached store, or an empty one if it is absent or damaged."""
    try:
        index = msgspec.msgpack.decode((entry / "index").read_bytes(), type=_Index)
        store = _mapped(entry, index, size)
        looks = map(xxhash.xxh3_64_intdigest, store.pixels)
        if store.pixels.nbytes <= _CHECKED_BYTES and list(looks) != store.facts["look"].tolist():
            raise ValueError("it never reached the disk")
        return index, store
    except (OSError, ValueError, msgspec.DecodeError):
        return _Index("", Tones(), b"", b"", {}), Store(np.empty((0, *size, 3), np.uint8), np.empty(0, FACTS), {})


def _mapped(entry: Path, index: _Index, size: Size) -> Store:
    facts = np.frombuffer(index.facts, FACTS)
    shape = (len(facts), *size, 3)
    pixels = np.memmap(entry / index.file, np.uint8, "r", shape=shape) if len(facts) else np.empty(shape, np.uint8)
    return Store(np.asarray(pixels), facts, index.failures)


def _evict_unused(root: Path) -> None:
    for entry in root.iterdir():
        if entry.is_dir() and entry.stat().st_mtime < time.time() - _UNUSED_DAYS * 86400:
            shutil.rmtree(entry, ignore_errors=True)


def _check_room(folder: Path, needed: int) -> None:
    if needed > shutil.disk_usage(folder).free:
        raise InputError(
            f"The decoded images need {needed / 2**30:,.1f} GiB in {folder}, which has less room. "
            "Use a smaller size, or point NIN_CACHE at another disk."
        )


def _decode_into(
    target: Path,
    files: Sequence[File],
    cached: list[int | None],
    old: Store,
    decoder: Callable[[bytes], Decoded],
    size: Size,
) -> tuple[np.ndarray, dict[int, str]]:
    def one(i: int) -> tuple[np.ndarray, tuple] | str:
        if (row := cached[i]) is not None:
            return old.pixels[row], old.facts[_OF_THE_FILE][row].item()
        try:
            content = files[i].read()
            decoded = decoder(content)
        except ImageError as error:
            return str(error)
        return decoded.pixels, _facts_of(content, decoded)

    _check_room(target.parent, len(files) * math.prod(size) * 3)
    facts, failures = np.zeros(len(files), FACTS), dict[int, str]()
    chunk = min(32, 1 + len(files) // 64)
    at_once = max(1, min(256, _BATCH_BYTES // (3 * math.prod(size))))
    with target.open("wb") as out, progress("Reading", len(files)) as advance:
        for results in batched(enumerate(mapped_if_slow(one, range(len(files)), chunk)), at_once):
            failures |= {i: result for i, result in results if isinstance(result, str)}
            if read := {i: result for i, result in results if not isinstance(result, str)}:
                pixels = np.stack([image for image, _ in read.values()])
                out.write(pixels.data)
                rows = list(read)
                facts[_OF_THE_FILE][rows] = [known for _, known in read.values()]
                facts["colour"][rows], facts["sketch"][rows] = _has_colour(pixels), sketched(pixels)
            advance(len(results))
        if out.tell() > _CHECKED_BYTES:
            out.flush()
            os.fsync(out.fileno())
    return np.delete(facts, list(failures)), failures


def _facts_of(content: bytes, decoded: Decoded) -> tuple:
    key, look = xxhash.xxh3_64_intdigest(content), xxhash.xxh3_64_intdigest(decoded.pixels.data)
    return key, look, decoded.size, decoded.levels or _NO_LEVELS, decoded.ink, decoded.loss


def _has_colour(images: np.ndarray) -> np.ndarray:
    """A few pixels settle it for most pictures, and only the others are searched whole."""
    pixels = images.reshape(len(images), -1, 3)
    found = _any_colour(pixels[:, :: 1 + pixels.shape[1] // 16])
    if not found.all():
        found[~found] = _any_colour(pixels[~found])
    return found


def _any_colour(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = pixels.transpose(2, 0, 1)
    return ((red != green) | (green != blue)).any(1)


def stack_levels(stacks: Sequence[Stack]) -> np.ndarray:
    return np.concatenate([levels_of(chunk) for stack in stacks for chunk in stack.chunks()])


def _stack_range(stacks: Sequence[Stack], tones: Tones) -> tuple[float, float]:
    levels, dtype = stack_levels(stacks), stacks[0].dtype
    try:
        value_range = array_range(dtype, levels, tones.value_range)
        brightest = Levels(*levels[levels[:, 2].argmax()])
        if (dtype == np.uint16 or value_range == tones.value_range) and (why := misfit(brightest, Ink.OPAQUE, tones)):
            raise ImageError(why)
    except ImageError as error:
        raise InputError(f"Cannot use the array of images: {error}.") from None
    return value_range


def store_stacks(stacks: Sequence[Stack], size: Size, tones: Tones) -> Store:
    count, channels = sum(stack.shape[0] for stack in stacks), stacks[0].shape[3]
    shape = (count, *size, channels)
    if any(stack.shape[3] != channels for stack in stacks):
        raise InputError("The arrays of one split differ in their number of channels.")
    value_range = None if stacks[0].dtype == np.uint8 else _stack_range(stacks, tones)
    keys, sizes = [], np.repeat([stack.shape[1:3] for stack in stacks], [stack.shape[0] for stack in stacks], 0)

    def chunks() -> Iterator[np.ndarray]:
        for stack in stacks:
            for chunk in stack.chunks():
                pixels = np.ascontiguousarray(to_uint8(chunk, value_range) if value_range else chunk)
                keys.append(np.fromiter(map(xxhash.xxh3_64_intdigest, pixels), np.uint64, len(pixels)))
                if pixels.shape[1:3] == size:
                    yield pixels
                else:
                    yield from (decode(image, size, channels=channels).pixels[None] for image in pixels)

    pixels = gathered(chunks(), shape)
    facts = np.zeros(count, FACTS)
    facts["key"] = facts["look"] = np.concatenate(keys)
    facts["size"], facts["levels"], facts["colour"] = sizes, np.nan, channels > 1
    return Store(pixels, facts, {})


def gathered(chunks: Iterator[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    if math.prod(shape) <= MEMORY_BYTES:
        pixels, filled = np.empty(shape, np.uint8), 0
        for chunk in chunks:
            pixels[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return pixels
    _check_room(cache_folder(), math.prod(shape))
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk).data)
        file.flush()
        return np.asarray(np.memmap(file, np.uint8, "r", shape=shape))
