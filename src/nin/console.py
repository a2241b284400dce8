"""Progress and remarks. They go to stderr, through the `nin` logger, so that a program can silence them."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

log = logging.getLogger("nin")


def plain(text: object) -> str:
    """Users' text with its control characters written as escapes, so that it cannot drive a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


def discard(stream: TextIO) -> None:
    """Send all that is written to `stream` from now on to nowhere, what waits in its buffer too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, since a progress bar swaps it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.WARNING or os.environ.get("RANK", "0") == "0":
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            try:
                print(prefix + plain(record.getMessage()), file=sys.stderr)
            except BrokenPipeError:  # nobody is reading any more, which is no reason to lose a run
                discard(sys.stderr)


log.addHandler(_Stderr())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def quietly() -> Iterator[None]:
    """Say nothing but errors from this thread, until the block ends."""
    thread = threading.get_ident()

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno > logging.WARNING

    log.addFilter(is_wanted)
    try:
        yield
    finally:
        log.removeFilter(is_wanted)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


@contextmanager
def progress(title: str, total: int, done: int = 0, unit: str = "images") -> Iterator[Callable[[int], None]]:
    """A bar over `total` units, with the rate and the time left. Off a terminal it is a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    console, first = Console(stderr=True), done
    drawn = (console.is_terminal or console.is_jupyter) and os.environ.get("RANK", "0") == "0"
    bar = Progress(
        title,
        BarColumn(),
        TaskProgressColumn(),
        "{task.description}",
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (drawn and log.isEnabledFor(logging.INFO)),
    )
    task = bar.add_task("", total=total, completed=done)
    started = said = time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, said
        done, now = done + count, time.monotonic()
        rate = max(done - first, 1) / max(now - started, 1e-6)
        status = f"{rate:,.0f} {unit}/s, {clock(max(total - done, 0) / rate)} left"
        bar.update(task, completed=done, description=status)
        if not drawn and now - said > _SECONDS_BETWEEN_LINES:
            log.info(f"{title}: {done / total:.0%}, {status}")
            said = now

    with bar:
        yield advance
