"""Activate, and take each map's mean."""

import math

import triton
import triton.language as tl
from torch import Tensor

from nin.kernels.gpu.forms import NO_POOL
from nin.kernels.gpu.pooling_backward import Unpool
from nin.kernels.gpu.tape import Maps, Tape
from nin.kernels.gpu.tiles import Pointer, Scalar, activate, columns_for, load_tile

_ROWS = 64  # all of an 8x8 map at once


@triton.jit(do_not_specialize=["cells"])
def mean_forward(
    VALUES: Pointer,
    SCALE: Pointer,
    SHIFT: Pointer,
    MEANS: Pointer,
    cells: Scalar,
    CHANNELS: tl.constexpr,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    image = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, cells, ROWS):
        cell = first + tl.arange(0, ROWS)
        present = cell < cells
        tile = load_tile(VALUES, image * cells + cell, present, columns, CHANNELS)
        tile = activate(tile, SCALE, SHIFT, columns, CHANNELS, RELU)
        total += tl.where(present[:, None], tile.to(tl.float32), 0.0)
    means = tl.sum(total, 0) / cells
    tl.store(MEANS + image * CHANNELS + columns, means.to(MEANS.dtype.element_ty), columns < CHANNELS)


def mean(maps: Maps, place: int, tape: Tape) -> Tensor:
    images, channels, height, width = maps.values.shape
    columns = columns_for(channels)
    means = maps.values.new_empty(images, channels)
    tape.launcher.launch(
        mean_forward,
        (images, math.ceil(channels / columns)),
        VALUES=maps.values,
        SCALE=maps.scale,
        SHIFT=maps.shift,
        MEANS=means,
        cells=height * width,
        CHANNELS=channels,
        RELU=maps.relu,
        ROWS=_ROWS,
        COLUMNS=columns,
    )
    tape.record(Unpool.of(maps, place, NO_POOL, routes=None, gain=1 / (height * width), mean=True))
    return means
