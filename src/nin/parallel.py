"""Map a function over threads, in order, with bounded memory."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_WORTH_A_THREAD = 4e-4  # seconds a call; shorter ones spend longer waiting for the interpreter than working
_VERY_SLOW = 1e-2
_NO_HICCUP = 50  # slow calls in a row, after many quick ones


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def mapped(function: Callable[[T], R], items: Iterable[T], workers: int | None = None) -> Iterator[R]:
    """Like `map`, but working a little ahead of the consumer."""
    workers = workers or min(cores(), 16)
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def mapped_if_slow(function: Callable[[T], R], items: Iterable[T], chunk: int) -> Iterator[R]:
    """`map`, until the calls prove slow. The rest go to threads, `chunk` at a time, or singly if very slow."""
    rest, slow, total = iter(items), 0, 0.0
    for done, item in enumerate(rest):
        start = time.perf_counter()
        result = function(item)
        seconds = time.perf_counter() - start
        slow = slow + 1 if seconds > _WORTH_A_THREAD else 0
        if done:  # the first call may only have paid for imports
            total += seconds
        yield result
        if slow >= 2 and seconds > _VERY_SLOW:
            yield from mapped(function, rest)
        elif slow >= 3 and (total > done * _WORTH_A_THREAD or slow >= _NO_HICCUP):
            yield from chain.from_iterable(mapped(lambda few: list(map(function, few)), batched(rest, chunk)))


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    batch = []
    for item in items:
        batch.append(item)
        if len(batch) == size:
            yield batch
            batch = []
    if batch:
        yield batch
