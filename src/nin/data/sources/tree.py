"""The files in a folder or an archive, without the litter."""

import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

import xxhash
from filelock import FileLock

from nin.console import log
from nin.data.images.decode import measure
from nin.data.listing import File, Skipped, printable
from nin.errors import ImageError, InputError
from nin.files import cache_folder

MAX_FILE_BYTES = 1 << 30
MAX_UNPACKED_BYTES = 128 << 30
MAX_DEPTH = 64

_IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"}
    | {".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
_SIDECARS = (
    *(".xml", ".json", ".jsonl", ".txt", ".csv", ".tsv", ".md", ".xmp", ".aae", ".thm"),
    *(".bin", ".gz", ".npz", ".mat", ".parquet", ".zip"),
)
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "system volume information", "lost+found"}

Place = tuple[str, ...]  # the parts of a path below the root
Tree = dict[Place, File]


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.casefold() in _LITTER


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _IMAGE_SUFFIXES


def is_image(file: File) -> bool:
    """By its suffix, so that a broken image is reported; under an unknown suffix or none, by its content."""
    if has_image_suffix(file.name):
        return True
    if file.name.lower().endswith(_SIDECARS):
        return False
    try:
        measure(file.name if Path(file.name).is_file() else file.read())
    except ImageError:
        return False
    return True


def disk_file(path: str) -> File:
    try:
        stat = os.stat(path)  # noqa: PTH116 (Path objects triple the time to list a large folder)
        state = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    except OSError:
        state = "missing"
    return File(printable(path), f"{os.path.abspath(path)} {state}", partial(_read, path))  # noqa: PTH100


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            _check_size(os.fstat(file.fileno()).st_size)
            return file.read()
    except OSError as error:
        raise ImageError(error.strerror) from None


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageError(f"the file is over the limit of {MAX_FILE_BYTES >> 30} GiB")


def walk(folder: str, skipped: list[Skipped], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each file's parts below `folder`, and its path, in order. Links are followed unless they lead back up."""
    real = os.path.realpath(folder)
    if real in above:
        return
    if len(above) > MAX_DEPTH:
        raise InputError(f"{folder} is nested deeper than the limit of {MAX_DEPTH} folders.")
    try:
        with os.scandir(folder) as entries:
            found = sorted((e.name, e.is_dir()) for e in entries if e.is_dir() or e.is_file() or e.is_symlink())
    except OSError as error:
        skipped.append(Skipped(printable(folder), error.strerror or str(error)))
        return
    for name, is_folder in found:
        if is_litter(name):
            continue
        path = os.path.join(folder, name)  # noqa: PTH118
        if is_folder:
            yield from (((name, *parts), inner) for parts, inner in walk(path, skipped, (*above, real)))
        else:
            yield (name,), path


def folder_tree(folder: Path, skipped: list[Skipped]) -> Tree:
    return {parts: disk_file(path) for parts, path in walk(str(folder), skipped)}


def zip_tree(path: Path) -> Tree:
    """A zip is read in place."""
    try:
        archive = _open_zip(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{path} is a damaged zip file ({error}). Make or fetch it again.") from None
    check_unpacked(path, sum(member.file_size for member in archive.infolist()))

    def read(member: zipfile.ZipInfo) -> bytes:
        _check_size(member.file_size)
        try:
            with archive.open(member) as stream:
                return stream.read(member.file_size)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError, ValueError) as error:
            raise ImageError(f"it cannot be unpacked: {error}") from None

    tree = {}
    for member in archive.infolist():
        if member.flag_bits & 1:
            raise InputError(f"{path} needs a password. Unpack it and pass the folder.")
        name = member.filename.replace("\\", "/")
        parts = PurePosixPath(name.lstrip("/")).parts
        if parts and not name.endswith("/") and not any(map(is_litter, parts)):
            tree[parts] = File(f"{path}/{name}", f"{name} {member.file_size} {member.CRC}", partial(read, member))
    return dict(sorted(tree.items()))


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        log.warning(f"The names in {path} are not UTF-8, so they are read as Western Windows writes them (cp850).")
        return zipfile.ZipFile(path, metadata_encoding="cp850")


def unpacked_tar(path: Path) -> Path:
    """A tar archive has no index, so it is unpacked into the cache, once."""
    key = xxhash.xxh3_64_hexdigest(os.fsencode(disk_file(str(path)).stamp))
    target = cache_folder("unpacked") / key
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            temporary, size = target.with_suffix(".partial"), 0
            try:
                temporary.mkdir(exist_ok=True)
                with tarfile.open(path) as archive:
                    for member in archive:
                        size += member.size
                        check_unpacked(path, size)
                        _extract(archive, member, temporary)
                temporary.rename(target)
            except (tarfile.TarError, EOFError, zlib.error) as error:
                reason = str(error).partition("\n")[0].rstrip(":")
                raise InputError(f"{path} is a damaged archive ({reason}). Fetch it again.") from None
            finally:
                shutil.rmtree(temporary, ignore_errors=True)
    return target


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    """A file or a hard link, and nothing else. Python 3.11.2 has no filter that makes `extract` safe."""
    if not (member.isfile() or member.islnk()):
        return
    target = _below(folder, member.name)
    target.parent.mkdir(parents=True, exist_ok=True)
    if member.islnk():
        original = _below(folder, member.linkname)
        if not original.is_file():
            raise tarfile.TarError(f"{member.name} is a link to a file that it lacks")
        if original != target:
            target.unlink(missing_ok=True)
            target.hardlink_to(original)
    elif content := archive.extractfile(member):
        target.unlink(missing_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file)


def _below(folder: Path, name: str) -> Path:
    path = Path(os.path.normpath(folder / name.lstrip("/")))
    if not path.is_relative_to(os.path.normpath(folder)):
        raise tarfile.TarError(f"{name} would lie outside it")
    return path


def check_unpacked(name: object, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(f"{name} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
