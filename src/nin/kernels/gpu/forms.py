"""A stage as the GPU sees it: a form, which decides the kernels, and the operands that they run on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from nin.windows import positions

Size = tuple[int, int]

_VECTOR = 8  # 16-bit values in the widest load
_MOST_VALUES = 2**31 - 1  # in one tensor, since the kernels' offsets have 32 bits


@dataclass(frozen=True)
class Window:
    """Its size, its stride and the padding around the map, each down and then across."""

    tall: int = 1
    wide: int = 1
    down: int = 1
    across: int = 1
    above: int = 0
    beside: int = 0
    ceil: bool = False  # keep a last window that hangs over the edge

    @property
    def taps(self) -> int:
        return self.tall * self.wide

    @cached_property
    def is_point(self) -> bool:
        return self.taps == self.down == self.across == 1 and self.above == self.beside == 0

    @property
    def stride(self) -> Size:
        return self.down, self.across

    @property
    def padding(self) -> Size:
        return self.above, self.beside

    def size_after(self, size: Sequence[int]) -> Size:
        height = positions(size[0], self.tall, self.down, self.above, self.ceil)
        width = positions(size[1], self.wide, self.across, self.beside, self.ceil)
        return height, width


@dataclass(frozen=True)
class Patch:
    """A window over maps of so many channels."""

    window: Window
    channels: int

    @property
    def values(self) -> int:
        return self.window.taps * self.channels


@dataclass(frozen=True)
class Conv:
    inputs: int
    outputs: int
    window: Window
    bias: bool

    @property
    def is_thin(self) -> bool:
        """Whether its input, such as an image's three channels, cannot be gathered in whole vectors."""
        return self.inputs % _VECTOR != 0 and not self.window.is_point

    @cached_property
    def patch(self) -> Patch:
        """What the kernels gather. Each pixel of a thin input is first given a row of its window as its channels."""
        if not self.is_thin:
            return Patch(self.window, self.inputs)
        run = math.ceil(self.window.wide * self.inputs / _VECTOR) * _VECTOR
        return Patch(replace(self.window, wide=1, across=1, beside=0), run)


@dataclass(frozen=True)
class Pool:
    window: Window
    maximum: bool  # or else the average of the values that lie inside the map


NO_POOL = Pool(Window(), maximum=False)  # it passes every value on


@dataclass(frozen=True, kw_only=True)
class Form:
    conv: Conv | None
    pool: Pool | None
    norm: bool
    measures: bool  # batch norm takes this batch's statistics
    relu: bool
    drops: bool
    mean: bool
    width: int  # of its output


class Weights(NamedTuple):
    """What a stage may learn."""

    filters: Tensor | None = None
    bias: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None


class Statistics(NamedTuple):
    """Batch norm's running statistics, and how it uses them."""

    mean: Tensor
    variance: Tensor
    batches: Tensor
    momentum: float
    eps: float


class Drop(NamedTuple):
    rate: float
    seed: Tensor  # on the device, so that each replay of a CUDA graph draws a new one


class Step(NamedTuple):
    """One stage of a run, ready for the kernels."""

    place: int
    form: Form
    weights: Weights
    statistics: Statistics | None
    drop: Drop | None

    @property
    def filters(self) -> Tensor:
        assert self.weights.filters is not None
        return self.weights.filters

    def with_own_statistics(self) -> "Step":
        """A step that updates copies of the running statistics."""
        if (kept := self.statistics) is None:
            return self
        copies = kept._replace(mean=kept.mean.clone(), variance=kept.variance.clone(), batches=kept.batches.clone())
        return self._replace(statistics=copies)


@dataclass(frozen=True, kw_only=True)
class Case:
    """All about a call that decides which kernels run, and whether they win. Each case is checked once on a card."""

    forms: tuple[Form, ...]
    learns: bool  # it is training, or a backward pass may follow
    frozen: tuple[tuple[int, str], ...]  # the weights that get no gradient all the same, by place and name
    dtype: torch.dtype  # of the maps
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    precision: str  # of float32 products: "tf32" where cuDNN may use that, else "tf32x3", which is as good as float32
    channels_last: bool
    magnitude: int  # of the number of pixels, in powers of four


def takes(forms: Sequence[Form], shape: Sequence[int]) -> bool:
    """Whether the stages can run an input of this shape. If it is simply wrong, the plain modules will say why."""
    images, channels, *size = shape
    if min(shape) < 1 or math.prod(shape) > _MOST_VALUES:
        return False
    for form, (unpooled, pooled) in zip(forms, _sizes(forms, size), strict=True):
        if min(*unpooled, *pooled) < 1 or (form.measures and images * math.prod(pooled) == 1):
            return False
        most = max(math.prod(unpooled), math.prod(pooled)) * max(form.width, _VECTOR)
        if form.conv:
            if form.conv.inputs != channels:
                return False
            most = max(most, size[0] * unpooled[1] * form.conv.patch.channels)
        if images * most > _MOST_VALUES:
            return False
        channels, size = form.width, list(pooled)
    return True


def multiply_adds(forms: Sequence[Form], size: Sequence[int]) -> int:
    """For one image, going forward."""
    total = 0
    for form, (unpooled, _) in zip(forms, _sizes(forms, size), strict=True):
        if conv := form.conv:
            total += math.prod(unpooled) * conv.window.taps * conv.inputs * conv.outputs
    return total


def _sizes(forms: Sequence[Form], size: Sequence[int]) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """For each stage, the size of its maps before its pooling and after."""
    for form in forms:
        unpooled = form.conv.window.size_after(size) if form.conv else size
        size = form.pool.window.size_after(unpooled) if form.pool else unpooled
        yield unpooled, size
