"""Keep freed memory for the next step. Otherwise glibc hands it back, and page faults take up to half of a step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_depth = 0


def reuse_large_blocks() -> None:
    """glibc reuses blocks up to the size of the largest that it has seen freed, to a limit of 32 MiB."""
    np.empty(31 << 20, np.uint8)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Within the block, the process's heap does not shrink. Does nothing under another C library."""
    global _depth
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if not _depth:  # to the values that glibc settles on by itself in a program with large arrays
            libc.mallopt(_MMAP_MAX, 65536)
            libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
            libc.malloc_trim(0)
