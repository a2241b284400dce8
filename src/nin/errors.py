"""The errors that nin raises on purpose. Each message gives the cause and the remedy."""

import difflib
import os
import shlex
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import NamedTuple


class NinError(Exception):
    exit_code = 1


class InputError(NinError, ValueError):
    """A path, file, name or option that nin cannot use."""

    exit_code = 2


class ImageError(InputError):
    """One image that cannot be read."""


class Way(NamedTuple):
    """One way to read data that could mean several things."""

    when: str
    options: Sequence[str] = ()
    inside: str | None = None  # a path below the data, to pass in its place


class LayoutError(InputError):
    """Data that cannot be read without the user's word: what was seen, and a command for each way to read it."""

    def __init__(self, seen: str, ways: Sequence[Way] = ()) -> None:
        super().__init__(seen, ways)
        self.seen, self.ways = seen, list(ways)
        self.data, self.command = "DATA", ["nin", "inspect", "DATA"]

    def offering(self, more: Iterable[Way]) -> "LayoutError":
        return LayoutError(self.seen, [*self.ways, *more])

    def lines(self) -> list[str]:
        lines = [self.seen]
        for way in self.ways:
            command = [*self.command, *way.options]
            if way.inside:
                command[command.index(self.data, 2)] = os.path.join(self.data, way.inside)  # noqa: PTH118
            lines += [f"{way.when}:", f"  {shlex.join(command)}"]
        return lines

    def __str__(self) -> str:
        return "\n".join(self.lines())


class TrainingError(NinError, RuntimeError):
    """A run that could not finish. Its last good checkpoint is kept."""


class LearningError(TrainingError):
    """A run that diverged or collapsed. The remedy is kept apart, since it depends on the command."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


def unknown(kind: str, name: str, known: Collection[str]) -> InputError:
    close = difflib.get_close_matches(name, known, 1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"Unknown {kind} {name!r}.{guess} Choose from: {', '.join(known)}.")


def some(items: Iterable[object], most: int = 6) -> str:
    """The first few items, for a message."""
    first = [str(item) for item in islice(items, most + 1)]
    return ", ".join(first[:most]) + (", ..." if len(first) > most else "")
