"""Launch kernels with the settings that suit a card, and find those settings."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from nin.kernels.gpu import card as cards
from nin.kernels.gpu.card import Card
from nin.kernels.gpu.tiles import columns_for
from nin.kernels.gpu.verdicts import Settings
from nin.parallel import mapped

T = TypeVar("T")


class Launcher:
    """Runs each task with its stored settings, or else with the first of its choices that fits the card."""

    def __init__(self, card: Card, settings: dict[str, Settings] | None = None) -> None:
        self.card, self.settings = card, dict(settings or {})

    def run(self, task: str, choices: Sequence[Settings], work: Callable[[Settings], T]) -> T:
        if task in self.settings:
            return work(self.settings[task])
        for choice in choices[:-1]:
            try:
                return work(choice)
            except OutOfResources:
                continue
        return work(choices[-1])

    def launch(self, kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
        kernel[grid](**arguments)

    def made(self, place: int, product: Tensor, rectified: bool) -> None:
        """Hears of each convolution's output that reaches memory. Unless it is `rectified`, it lacks its bias."""

    def grid(self, settings: Settings, rows: int, slices: int) -> tuple[int, int]:
        """For each slice of the channels, enough programs to fill the card. They walk over the rows together."""
        filling = max(1, self.card.processors * settings.programs // slices)
        return slices, min(filling, math.ceil(rows / settings.rows))


class Request(NamedTuple):
    """A launch that was asked for."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    def compiled(self) -> Any:
        tensor = next(value for value in self.arguments.values() if isinstance(value, Tensor))
        with torch.cuda.device_of(tensor):
            return self.kernel.warmup(grid=self.grid, **self.arguments)

    def signature(self) -> str:
        """Equal for requests that one compiled kernel serves. Lower-case arguments but Triton's own are sizes."""
        fixed = {name: value for name, value in self.arguments.items() if name.isupper() or name.startswith("num_")}
        return repr((self.kernel.__name__, {name: _kind(value) for name, value in fixed.items()}))


def _kind(argument: object) -> object:
    if isinstance(argument, tuple):
        return [_kind(part) for part in argument]
    return argument.dtype if isinstance(argument, Tensor) else argument


class Compiler(Launcher):
    """Launches nothing, so its results are rubbish. It notes the kernels asked for, to compile them together."""

    def __init__(self, card: Card, settings: dict[str, Settings] | None = None) -> None:
        super().__init__(card, settings)
        self.requests: list[Request] = []

    def run(self, task: str, choices: Sequence[Settings], work: Callable[[Settings], T]) -> T:
        if task in self.settings:
            return work(self.settings[task])
        results = [work(choice) for choice in choices]
        return results[0]

    def launch(self, kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
        self.requests.append(Request(kernel, grid, arguments))

    def compile(self) -> None:
        """On every core. Whatever fails here is compiled again at its launch, and reported if it fails there.

        Python 3.11's parser now and then fails in threads, and Triton's `AsyncCompileMode` would keep that for good.
        """
        distinct = {request.signature(): request for request in self.requests}
        for request in distinct.values():
            getattr(request.kernel, "cache_key", None)  # this parses it too, so it is done before the threads begin
        list(mapped(_compile_quietly, distinct.values()))


def _compile_quietly(request: Request) -> None:
    with suppress(Exception):
        request.compiled()


class Tuner(Launcher):
    """Times each task's choices when it first meets the task, and keeps the fastest."""

    def run(self, task: str, choices: Sequence[Settings], work: Callable[[Settings], T]) -> T:
        if task not in self.settings:
            self.settings[task] = min(choices, key=partial(_seconds, work))
        return work(self.settings[task])


class Witness(Launcher):
    """Keeps each convolution's output, by its stage's place."""

    def __init__(self, card: Card, settings: dict[str, Settings]) -> None:
        super().__init__(card, settings)
        self.products: dict[int, tuple[Tensor, bool]] = {}

    def made(self, place: int, product: Tensor, rectified: bool) -> None:
        self.products[place] = product.detach(), rectified


def _seconds(work: Callable[[Settings], object], choice: Settings) -> float:
    try:
        return cards.seconds(partial(work, choice), graphed=True)
    except OutOfResources:
        return math.inf


def at_each_load(choices: Sequence[Settings], loads: Sequence[int]) -> list[Settings]:
    """Each choice with each number of programs on a processor. Those share one compiled kernel."""
    return [choice.replace(programs=load) for choice in choices for load in loads]


@cache
def streaming_choices(channels: int) -> list[Settings]:
    """For a kernel with no product, in which each thread moves one vector at a time."""
    columns = columns_for(channels)
    return at_each_load([Settings(rows=1024 // columns, columns=columns)], (8, 4, 16))
