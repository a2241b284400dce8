"""Fetch files into the cache: with retries, from where the last try stopped, and from a second host."""

import time
import urllib.request
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError

from filelock import FileLock

from nin.console import log, progress
from nin.data.named import NAMED_SETS, Host
from nin.errors import InputError
from nin.files import PARTIAL, cache_folder

_WAITS = (1, 4, 15)  # seconds before each retry
_TIMEOUT = 30
_MOST_BYTES = 4 << 30  # SVHN's largest file has 1.3 GB


def download(name: str) -> Path:
    """The set's folder in the cache, after fetching whichever of its files is missing or damaged."""
    known = NAMED_SETS[name]
    hosts = [Host(known.address, known.files)]
    if known.second_host:
        hosts.append(known.second_host)
    return download_from(hosts, name, remedy=", or pass the path of a local copy")


def download_from(hosts: Sequence[Host], name: str, remedy: str = "") -> Path:
    """A second host's files may be in another format, so they lie apart."""
    home = cache_folder("downloads", name)
    folders = dict(zip((home, home.with_name(f"{name}-second")), hosts, strict=False))
    failures = []
    with FileLock(home / ".lock"):
        complete_first = sorted(folders, key=lambda folder: not _has_all(folder, folders[folder]))
        for folder in complete_first:
            if (failure := _fetch_all(folders[folder], folder)) is None:
                return folder
            failures.append(failure)
    raise InputError(" ".join([*failures, f"Fetch it another way and put it in {home}{remedy}."]))


def _has_all(folder: Path, host: Host) -> bool:
    return all((folder / file).exists() for file in host.files)


def _fetch_all(host: Host, folder: Path) -> str | None:
    """What went wrong, if anything did."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    for file, checksum in host.files.items():
        try:
            pooch.retrieve(host.address + file, f"sha256:{checksum}", file, folder, downloader=_with_retries)
        except (OSError, HTTPException) as error:
            return f"Could not download {host.address}{file} ({error})."
        except ValueError:
            return f"What {host.address}{file} sent does not match its checksum."
    return None


def _with_retries(url: str, target: str, _: object) -> None:
    """What has arrived is kept beside `target`, for the next try and for the next run."""
    log.info(f"Downloading {url}")
    partial = Path(target).with_name(f".{url.rpartition('/')[2]}{PARTIAL}")
    for wait in (*_WAITS, None):
        try:
            _append_the_rest(url, partial)
            break
        except (OSError, HTTPException) as error:
            if wait is None or _is_final(error):
                raise
            log.warning(f"The download failed ({error}). Trying again in {wait} s.")
            time.sleep(wait)
    partial.replace(target)


def _is_final(error: Exception) -> bool:
    if not isinstance(error, HTTPError):
        return False
    return error.code < HTTPStatus.INTERNAL_SERVER_ERROR and error.code != HTTPStatus.TOO_MANY_REQUESTS


def _append_the_rest(url: str, partial: Path) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT)
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # it is all here; the checksum will tell
            return
        raise
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        have = 0
    total = have + (response.length or 0)
    with (
        response,
        partial.open("ab" if have else "wb") as file,
        progress("Downloading", max(1, total >> 10), have >> 10, unit="kB") as advance,
    ):
        while block := response.read(1 << 16):
            file.write(block)
            advance(len(block) >> 10)
            if file.tell() > _MOST_BYTES:
                partial.unlink()
                raise ValueError("it is larger than any named set")
        if file.tell() < total:
            raise ConnectionError(f"cut off after {file.tell():,} of {total:,} bytes")
