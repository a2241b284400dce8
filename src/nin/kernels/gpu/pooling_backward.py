"""The way back through dropout, a pool or a mean, and the ReLU before them, in one trip through memory."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nin.kernels.gpu.forms import Pool
from nin.kernels.gpu.launch import streaming_choices
from nin.kernels.gpu.tape import Flow, Maps, Tape, new_maps, new_sums
from nin.kernels.gpu.tiles import (
    Pointer,
    Scalar,
    Tile,
    activate,
    load_flow,
    load_tile,
    locate,
    share_in_average,
    store_sums,
    store_tile,
)
from nin.kernels.gpu.verdicts import Settings


@triton.jit(do_not_specialize=["count", "height", "width", "pooled_height", "pooled_width"])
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
                flow *= share_in_average(y, x, height, width, WINDOW)[:, None]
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

        task = f"stage {self.place}: unpool {window.taps} of {channels}"
        return tape.launcher.run(task, streaming_choices(channels), work)
