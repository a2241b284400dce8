"""Read a chain of modules as stages. The CPU's kernels and the GPU's both run what is read here."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nin.kernels.padded import AvgPool2d


class Mean(nn.Module):
    """Each map's mean, as a module that the kernels know."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3))


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Neighbouring modules, in the order in which they run. Any of them may be absent."""

    conv: nn.Conv2d | None
    pool: nn.MaxPool2d | nn.AvgPool2d | None
    norm: nn.BatchNorm2d | None
    relu: nn.ReLU | None
    dropout: nn.Dropout | None
    mean: Mean | None
    width: int  # of its output

    @property
    def modules(self) -> list[nn.Module]:
        parts = self.conv, self.pool, self.norm, self.relu, self.dropout, self.mean
        return [part for part in parts if part is not None]


def take_stage(modules: deque[nn.Module], width: int, suits: Callable[[nn.Module], bool]) -> Stage:
    """Take one stage from the front, for an input of `width` channels. `suits` says which modules a device can run.

    Types must match exactly, since a subclass may compute anything.
    """

    def take(*kinds: type) -> Any:
        if modules and type(modules[0]) in kinds and suits(modules[0]):
            return modules.popleft()
        return None

    conv = take(nn.Conv2d)
    if conv is not None:
        width = conv.out_channels
    pool = take(nn.MaxPool2d, nn.AvgPool2d, AvgPool2d)
    norm = take(nn.BatchNorm2d) if _norm_and_relu_come_next(modules, width) else None
    relu = take(nn.ReLU)
    dropout = take(nn.Dropout)
    mean = None
    if modules and type(modules[0]).forward is Mean.forward:
        mean = take(type(modules[0]))
    return Stage(conv=conv, pool=pool, norm=norm, relu=relu, dropout=dropout, mean=mean, width=width)


def _norm_and_relu_come_next(modules: deque[nn.Module], width: int) -> bool:
    if len(modules) < 2 or type(modules[1]) is not nn.ReLU:
        return False
    norm = modules[0]
    return (
        type(norm) is nn.BatchNorm2d
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.num_features == width
    )


def in_turn(modules: Iterable[nn.Module], x: Tensor) -> Tensor:
    """The plain path."""
    for module in modules:
        x = module(x)
    return x


def is_dense(conv: nn.Conv2d) -> bool:
    """Whether every output reads a whole window of every input, with zeros beyond the edge."""
    return conv.dilation == (1, 1) and conv.groups == 1 and conv.padding_mode == "zeros"


def pool_geometry(pool: nn.MaxPool2d | nn.AvgPool2d) -> tuple[int, ...]:
    """The windows' size, stride and padding, each down and then across."""
    numbers: list[int] = []
    for setting in pool.kernel_size, pool.stride, pool.padding:
        pair = setting if isinstance(setting, (tuple, list)) else (setting,)
        numbers += [int(pair[0]), int(pair[-1])]
    return tuple(numbers)
