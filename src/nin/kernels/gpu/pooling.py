"""Activate, pool, drop out and measure, each if asked, in one trip through memory."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nin.kernels.gpu.forms import NO_POOL, Drop, Pool
from nin.kernels.gpu.launch import streaming_choices
from nin.kernels.gpu.pooling_backward import Unpool
from nin.kernels.gpu.tape import Maps, Tape, new_maps, new_sums
from nin.kernels.gpu.tiles import (
    Pointer,
    Scalar,
    Tile,
    activate,
    larger,
    load_tile,
    locate,
    share_in_average,
    store_sums,
    store_tile,
)
from nin.kernels.gpu.verdicts import Settings

# An output's route is one byte: the tap that won its window, zero for an average, or this if no gradient flows.
_BLOCKED = tl.constexpr(127)
_DROP_BITS = 24


@triton.jit
def _is_kept(SEED: Pointer, index: Tile, threshold: Scalar) -> Tile:
    """Dropout's choice for each value, by MurmurHash3's finaliser with the seed mixed in twice."""
    seed = tl.load(SEED)
    hashed = index.to(tl.uint32) + seed.to(tl.uint32)
    hashed = (hashed ^ (hashed >> 16)) * 0x85EBCA6B
    hashed = (hashed ^ (hashed >> 13) ^ (seed >> 32).to(tl.uint32)) * 0xC2B2AE35
    return (hashed >> 8).to(tl.int32) >= threshold


@triton.jit(do_not_specialize=["count", "height", "width", "pooled_height", "pooled_width", "threshold"])
def pool_forward(
    VALUES: Pointer,
    SCALE: Pointer,
    SHIFT: Pointer,
    SEED: Pointer,
    POOLED: Pointer,
    ROUTES: Pointer,
    SUMS: Pointer,
    count: Scalar,
    height: Scalar,
    width: Scalar,
    pooled_height: Scalar,
    pooled_width: Scalar,
    threshold: Scalar,
    gain: Scalar,
    CHANNELS: tl.constexpr,
    RELU: tl.constexpr,
    WINDOW: tl.constexpr,
    MAXIMUM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if SUMS is not None:
        total = tl.zeros([ROWS, COLUMNS], SUMS.dtype.element_ty)
        total_square = tl.zeros([ROWS, COLUMNS], SUMS.dtype.element_ty)
    for first in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        rows = first + tl.arange(0, ROWS)
        present = rows < count
        image, y, x = locate(rows, pooled_height, pooled_width)
        # Starting a maximum from zero is its ReLU, and blocks the gradient where no value is positive.
        pooled = tl.full([ROWS, COLUMNS], float("-inf") if MAXIMUM and not RELU else 0.0, tl.float32)
        route = tl.full([ROWS, COLUMNS], _BLOCKED if MAXIMUM else 0, tl.int32)
        for tap in tl.static_range(tl.constexpr(WINDOW.taps)):
            tap_y = y * WINDOW.down - WINDOW.above + tap // WINDOW.wide
            tap_x = x * WINDOW.across - WINDOW.beside + tap % WINDOW.wide
            inside = present & (tap_y >= 0) & (tap_y < height) & (tap_x >= 0) & (tap_x < width)
            value = load_tile(VALUES, (image * height + tap_y) * width + tap_x, inside, columns, CHANNELS)
            value = activate(value, SCALE, SHIFT, columns, CHANNELS, RELU and not MAXIMUM).to(tl.float32)
            if MAXIMUM:
                if SHIFT is not None or not RELU:  # otherwise the zero that was loaded cannot win
                    value = tl.where(inside[:, None], value, float("-inf"))
                route = tl.where(value > pooled, tap, route)
                pooled = larger(pooled, value)
            else:
                pooled += tl.where(inside[:, None], value, 0.0)
        if WINDOW.taps > 1 and not MAXIMUM:
            pooled *= share_in_average(y, x, height, width, WINDOW)[:, None]
        if SEED is not None:
            kept = _is_kept(SEED, rows[:, None] * CHANNELS + columns[None, :], threshold)
            pooled *= tl.where(kept, gain, 0.0)
            route = tl.where(kept, route, _BLOCKED)
        if POOLED is not None:
            store_tile(POOLED, rows, present, columns, CHANNELS, pooled)
        if ROUTES is not None:
            store_tile(ROUTES, rows, present, columns, CHANNELS, route)
        if SUMS is not None:
            counted = tl.where(present[:, None], pooled, 0.0).to(SUMS.dtype.element_ty)
            total += counted
            total_square += counted * counted
    if SUMS is not None:
        store_sums(SUMS, columns, CHANNELS, total, total_square)


def _gain(drop: Drop | None) -> float:
    return 1 / (1 - drop.rate) if drop else 1.0


def pool(
    maps: Maps, place: int, tape: Tape, kind: Pool = NO_POOL, drop: Drop | None = None, measure: bool = False
) -> tuple[Maps, Tensor | None]:
    """Plain maps, and their sums if they are to be measured. With no more arguments, this only activates."""
    images, channels, height, width = maps.values.shape
    pooled_height, pooled_width = kind.window.size_after((height, width))
    shape = (images, channels, pooled_height, pooled_width)
    count = images * pooled_height * pooled_width
    changes = maps.shift is not None or kind != NO_POOL or drop is not None
    routed = tape.keeps and (kind.maximum or drop is not None)

    def work(settings: Settings) -> tuple[Tensor, Tensor | None, Tensor | None]:
        grid = tape.launcher.grid(settings, count, math.ceil(channels / settings.columns))
        pooled = new_maps(maps.values, shape) if changes else maps.values
        routes = new_maps(maps.values, shape, torch.int8) if routed else None
        sums = new_sums(maps.values, grid[1], channels, tape.exact) if measure else None
        tape.launcher.launch(
            pool_forward,
            grid,
            VALUES=maps.values,
            SCALE=maps.scale,
            SHIFT=maps.shift,
            SEED=drop.seed if drop else None,
            POOLED=pooled if changes else None,
            ROUTES=routes,
            SUMS=sums,
            count=count,
            height=height,
            width=width,
            pooled_height=pooled_height,
            pooled_width=pooled_width,
            threshold=round(drop.rate * 2**_DROP_BITS) if drop else 0,
            gain=_gain(drop),
            CHANNELS=channels,
            RELU=maps.relu,
            WINDOW=kind.window,
            MAXIMUM=kind.maximum,
            ROWS=settings.rows,
            COLUMNS=settings.columns,
            num_warps=settings.warps,
        )
        return pooled, routes, sums

    pooled, routes, sums = maps.values, None, None
    if changes or measure:
        task = f"stage {place}: pool {kind.window.taps} of {channels}"
        pooled, routes, sums = tape.launcher.run(task, streaming_choices(channels), work)
    if changes or maps.relu:
        tape.record(Unpool.of(maps, place, kind, routes, _gain(drop)))
    return Maps(pooled), sums
