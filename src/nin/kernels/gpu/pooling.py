"""Activate, pool, drop out and measure, each if asked, in one trip through memory."""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nin.kernels.gpu.forms import NO_POOL, Drop, Pool
from nin.kernels.gpu.launch import at_each_load
from nin.kernels.gpu.tape import Flow, Maps, Tape, new_maps, new_sums
from nin.kernels.gpu.tiles import (
    Pointer,
    Scalar,
    Tile,
    activate,
    larger,
    load_flow,
    load_tile,
    locate,
    power_of_two,
    store_sums,
    store_tile,
)
from nin.kernels.gpu.verdicts import Settings

# An output's route is one byte: the tap that won its window, zero for an average, or this if no gradient flows.
_BLOCKED = tl.constexpr(127)
_DROP_BITS = 24
_SIZES = ["count", "height", "width", "pooled_height", "pooled_width"]


@triton.jit
def _is_kept(SEED: Pointer, index: Tile, threshold: Scalar) -> Tile:
    """Dropout's choice for each value, by MurmurHash3's finaliser with the seed mixed in twice."""
    seed = tl.load(SEED)
    hashed = index.to(tl.uint32) + seed.to(tl.uint32)
    hashed = (hashed ^ (hashed >> 16)) * 0x85EBCA6B
    hashed = (hashed ^ (hashed >> 13) ^ (seed >> 32).to(tl.uint32)) * 0xC2B2AE35
    return (hashed >> 8).to(tl.int32) >= threshold


@triton.jit
def _share(y: Tile, x: Tile, height: Scalar, width: Scalar, WINDOW: tl.constexpr) -> Tile:
    """What each value counts for in the average at (y, x): one over the number of its taps that lie inside the map."""
    top = y * WINDOW.down - WINDOW.above
    left = x * WINDOW.across - WINDOW.beside
    tall = tl.minimum(top + WINDOW.tall, height) - tl.maximum(top, 0)
    wide = tl.minimum(left + WINDOW.wide, width) - tl.maximum(left, 0)
    return 1.0 / tl.maximum(tall * wide, 1)


@triton.jit(do_not_specialize=[*_SIZES, "threshold"])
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
            pooled *= _share(y, x, height, width, WINDOW)[:, None]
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


@triton.jit(do_not_specialize=_SIZES)
def pool_backward(
    FLOW: Pointer,
    RAW: Pointer,
    FACTORS: Pointer,
    ROUTES: Pointer,
    VALUES: Pointer,
    SCALE: Pointer,
    SHIFT: Pointer,
    UNPOOLED: Pointer,
    SUMS: Pointer,
    count: Scalar,
    height: Scalar,
    width: Scalar,
    pooled_height: Scalar,
    pooled_width: Scalar,
    gain: Scalar,
    CHANNELS: tl.constexpr,
    RELU: tl.constexpr,
    WINDOW: tl.constexpr,
    MAXIMUM: tl.constexpr,
    MEAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The map is cut into `count` cells, each one stride a side. A cell gathers from the few windows that overlap it.

    With MEAN, the flow has one row for each image, which all of that image's pixels share.
    """
    DEEP: tl.constexpr = (WINDOW.tall + WINDOW.down - 1) // WINDOW.down
    BROAD: tl.constexpr = (WINDOW.wide + WINDOW.across - 1) // WINDOW.across
    cells_down = tl.cdiv(height + WINDOW.above, WINDOW.down)
    cells_across = tl.cdiv(width + WINDOW.beside, WINDOW.across)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    total_by_raw = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        cells = first + tl.arange(0, ROWS)
        present = cells < count
        image, cell_y, cell_x = locate(cells, cells_down, cells_across)

        flows: tl.tuple = ()
        routes: tl.tuple = ()
        for window in tl.static_range(DEEP * BROAD):
            y = cell_y - window // BROAD
            x = cell_x - window % BROAD
            exists = present & (y >= 0) & (y < pooled_height) & (x >= 0) & (x < pooled_width)
            rows = (image * pooled_height + y) * pooled_width + x
            flow = load_flow(FLOW, RAW, FACTORS, image if MEAN else rows, exists, columns, CHANNELS)
            flow = flow.to(tl.float32) * gain
            if WINDOW.taps > 1 and not MAXIMUM:
                flow *= _share(y, x, height, width, WINDOW)[:, None]
            route = tl.zeros([ROWS, COLUMNS], tl.int8)
            if ROUTES is not None:
                route = load_tile(ROUTES, rows, exists, columns, CHANNELS)
            flows += (flow,)
            routes += (route,)

        for down in tl.static_range(tl.constexpr(WINDOW.down)):
            for across in tl.static_range(tl.constexpr(WINDOW.across)):
                y = cell_y * WINDOW.down - WINDOW.above + down
                x = cell_x * WINDOW.across - WINDOW.beside + across
                inside = present & (y >= 0) & (y < height) & (x >= 0) & (x < width)
                rows = (image * height + y) * width + x
                flow = _gather(flows, routes, down, across, BROAD, WINDOW, MAXIMUM)
                if not MAXIMUM:  # only a pixel inside the map can have won a maximum
                    flow = tl.where(inside[:, None], flow, 0.0)
                if VALUES is not None:
                    raw = load_tile(VALUES, rows, inside, columns, CHANNELS)
                    if RELU and not MAXIMUM:
                        flow = tl.where(activate(raw, SCALE, SHIFT, columns, CHANNELS, False) <= 0, 0.0, flow)
                    if SCALE is not None:
                        total_by_raw += flow * raw.to(tl.float32)
                total += flow
                store_tile(UNPOOLED, rows, inside, columns, CHANNELS, flow)
    if SUMS is not None:
        store_sums(SUMS, columns, CHANNELS, total, total_by_raw)


@triton.jit
def _gather(
    flows: tl.tuple,
    routes: tl.tuple,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    BROAD: tl.constexpr,
    WINDOW: tl.constexpr,
    MAXIMUM: tl.constexpr,
) -> Tile:
    """What the windows over a cell send to the pixel at (DOWN, ACROSS) in it."""
    flow = tl.zeros_like(flows[0])
    for window in tl.static_range(len(flows)):
        flow = _add_from(
            flow,
            flows[window],
            routes[window],
            window // BROAD * WINDOW.down + DOWN,
            window % BROAD * WINDOW.across + ACROSS,
            WINDOW,
            MAXIMUM,
        )
    return flow


@triton.jit
def _add_from(
    flow: Tile,
    sent: Tile,
    route: Tile,
    TAP_Y: tl.constexpr,
    TAP_X: tl.constexpr,
    WINDOW: tl.constexpr,
    MAXIMUM: tl.constexpr,
) -> Tile:
    if TAP_Y < WINDOW.tall and TAP_X < WINDOW.wide:
        TAP: tl.constexpr = TAP_Y * WINDOW.wide + TAP_X if MAXIMUM else 0
        flow += tl.where(route == TAP, sent, 0.0)
    return flow


def columns_for(channels: int) -> int:
    """The width of a tile that leaves few of its columns idle."""
    if channels % 64 == 0:
        return 64
    return min(32, power_of_two(channels))


@cache
def _choices(channels: int) -> list[Settings]:
    columns = columns_for(channels)
    return at_each_load([Settings(rows=1024 // columns, columns=columns)], (8, 4, 16))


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
        pooled, routes, sums = tape.launcher.run(task, _choices(channels), work)
    if changes or maps.relu:
        tape.record(Unpool.of(maps, place, kind, routes, _gain(drop)))
    return Maps(pooled), sums


class Unpool(NamedTuple):
    """The backward pass of `pool`, and of a mean over each map."""

    place: int
    shape: torch.Size
    values: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    relu: bool
    summed: bool
    kind: Pool
    routes: Tensor | None
    gain: float
    mean: bool

    @classmethod
    def of(cls, maps: Maps, place: int, kind: Pool, routes: Tensor | None, gain: float, mean: bool = False) -> "Unpool":
        # A maximum's routes know where the ReLU was off, so the maps themselves can often be freed.
        needs_values = maps.scale is not None or (maps.relu and not kind.maximum)
        return cls(
            place=place,
            shape=maps.values.shape,
            values=maps.values if needs_values else None,
            scale=maps.scale,
            shift=maps.shift,
            relu=maps.relu,
            summed=not maps.is_plain,
            kind=kind,
            routes=routes,
            gain=gain,
            mean=mean,
        )

    def backward(self, flow: Flow, tape: Tape) -> Flow:
        images, channels, height, width = self.shape
        window = self.kind.window
        pooled_height, pooled_width = window.size_after((height, width))
        cells_down = math.ceil((height + window.above) / window.down)
        cells_across = math.ceil((width + window.beside) / window.across)
        count = images * cells_down * cells_across

        def work(settings: Settings) -> Flow:
            grid = tape.launcher.grid(settings, count, math.ceil(channels / settings.columns))
            unpooled = new_maps(flow.values, self.shape)
            sums = new_sums(flow.values, grid[1], channels) if self.summed else None
            tape.launcher.launch(
                pool_backward,
                grid,
                FLOW=flow.values,
                RAW=flow.raw,
                FACTORS=flow.factors,
                ROUTES=self.routes,
                VALUES=self.values,
                SCALE=self.scale,
                SHIFT=self.shift,
                UNPOOLED=unpooled,
                SUMS=sums,
                count=count,
                height=height,
                width=width,
                pooled_height=pooled_height,
                pooled_width=pooled_width,
                gain=self.gain,
                CHANNELS=channels,
                RELU=self.relu,
                WINDOW=window,
                MAXIMUM=self.kind.maximum,
                MEAN=self.mean,
                ROWS=settings.rows,
                COLUMNS=settings.columns,
                num_warps=settings.warps,
            )
            return Flow(unpooled, sums)

        return tape.launcher.run(f"stage {self.place}: unpool {window.taps} of {channels}", _choices(channels), work)
