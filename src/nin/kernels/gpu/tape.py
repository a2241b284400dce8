"""What passes between kernels, forward and back.

Tensors are NCHW to PyTorch and channels last in memory, so a kernel sees a matrix with a row for each pixel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nin.kernels.gpu.launch import Launcher


class Maps(NamedTuple):
    """Maps that stand for `relu(values * scale + shift)`. Whichever kernel reads them applies that on the way in.

    With `relu` and no `shift`, the values are rectified already, and only the gradient has yet to pass the ReLU.
    """

    values: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None
    relu: bool = False

    @property
    def is_plain(self) -> bool:
        return self.shift is None and not self.relu


class Flow(NamedTuple):
    """A gradient on its way back.

    The kernel that takes it through a ReLU adds up, for each channel, `values` and `values` times the raw maps. Batch
    norm turns those `sums` into three `factors`, and the next kernel reads `a * values + b * raw + c`.
    """

    values: Tensor
    sums: Tensor | None = None
    raw: Tensor | None = None
    factors: Tensor | None = None


class Entry(Protocol):
    """A named tuple with what one operation needs for its backward pass."""

    @property
    def place(self) -> int: ...

    def backward(self, flow: Flow, tape: "Tape") -> Flow: ...


@dataclass(kw_only=True)
class Tape:
    """One pass over the stages, forward or back."""

    launcher: Launcher
    dtype: torch.dtype  # of the maps
    precision: str  # of the products, in Triton's words
    keeps: bool  # whether a backward pass may follow
    wanted: set[tuple[int, str]]  # the gradients that are asked for, by place and name
    wants_input: bool
    entries: list[Entry] = field(default_factory=list)
    gradients: dict[tuple[int, str], Tensor] = field(default_factory=dict)

    def record(self, entry: Entry) -> None:
        if self.keeps and self.flows_before(entry.place + 1):
            self.entries.append(entry)

    def flows_before(self, place: int) -> bool:
        """Whether anything before that stage needs a gradient."""
        return self.wants_input or any(earlier < place for earlier, _ in self.wanted)

    @property
    def exact(self) -> bool:
        return self.precision == "tf32x3"

    @property
    def operand_bytes(self) -> int:
        """What a weight takes on the chip. An exact product keeps each in two parts."""
        return 8 if self.exact else self.dtype.itemsize


def new_maps(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def new_sums(like: Tensor, programs: int, width: int, exact: bool = False) -> Tensor:
    """Two sums for each channel from each program. Adding them afterwards needs no atomics, so results repeat."""
    return like.new_empty((programs, 2, width), dtype=torch.float64 if exact else torch.float32)


def pixels(maps: Tensor) -> int:
    return maps.numel() // maps.shape[1]
