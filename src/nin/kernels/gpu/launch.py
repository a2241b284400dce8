"""Launch kernels with the settings that suit a card, and find those settings."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from nin.kernels.gpu import card as cards
from nin.kernels.gpu.card import Card
from nin.kernels.gpu.tiles import columns_for
from nin.kernels.gpu.verdicts import Settings
from nin.parallel import cores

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


class Compiler(Launcher):
    """Launches nothing, so its results are rubbish. It notes the kernels asked for, to compile them together."""

    def __init__(self, card: Card, settings: dict[str, Settings] | None = None) -> None:
        super().__init__(card, settings)
        self.noted: list[Callable[[], Any]] = []

    def run(self, task: str, choices: Sequence[Settings], work: Callable[[Settings], T]) -> T:
        if task in self.settings:
            return work(self.settings[task])
        results = [work(choice) for choice in choices]
        return results[0]

    def launch(self, kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
        self.noted.append(partial(kernel.warmup, grid=grid, **arguments))

    def compile(self) -> None:
        """On every core. A kernel that fails here fails again when it is launched, and is reported then."""
        with ThreadPoolExecutor(cores()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for begin in self.noted:
                begin()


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
