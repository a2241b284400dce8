"""A layer's backward pass: the gradients of its weights and of its input, from one read of each tensor."""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.grad import conv2d_input

from nin.kernels.gpu.forms import Conv
from nin.kernels.gpu.launch import at_each_load
from nin.kernels.gpu.norm import plain_flow
from nin.kernels.gpu.patches import Pieces, as_filters, columns_of, halved, load_patches, operand, tile_width
from nin.kernels.gpu.tape import Flow, Maps, Tape, new_maps, new_sums, pixels
from nin.kernels.gpu.tiles import Pointer, Scalar, activate, load_flow, load_tile, store_sums, store_tile
from nin.kernels.gpu.verdicts import Settings


@triton.jit(do_not_specialize=["count", "height", "width", "out_height", "out_width"])
def product_backward(
    FLOW: Pointer,
    RAW: Pointer,
    FACTORS: Pointer,
    MATRIX: Pointer,
    VALUES: Pointer,
    SCALE: Pointer,
    SHIFT: Pointer,
    BY_INPUT: Pointer,
    BY_MATRIX: Pointer,
    SUMS: Pointer,
    count: Scalar,
    height: Scalar,
    width: Scalar,
    out_height: Scalar,
    out_width: Scalar,
    RELU: tl.constexpr,
    PATCH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program owns COLUMNS inputs and every output. It writes its own part of the weights' gradient."""
    DTYPE: tl.constexpr = VALUES.dtype.element_ty
    inputs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    outputs = columns_of(0, PIECES)
    by_matrix = [tl.zeros([COLUMNS, piece.shape[0]], tl.float32) for piece in outputs]
    if BY_INPUT is not None:
        weights = [load_tile(MATRIX, piece, piece < OUTPUTS, inputs, PATCH.values) for piece in outputs]
        weights = [operand(block, DTYPE, PRECISION) for block in weights]
    total = tl.zeros([ROWS // 2, COLUMNS], tl.float32)
    total_by_raw = tl.zeros([ROWS // 2, COLUMNS], tl.float32)
    start = tl.program_id(1) * ROWS
    stride = tl.num_programs(1) * ROWS
    # After batch norm the raw tile is wanted in two layouts. Triton then does not fetch it ahead, so the loop does.
    if SCALE is not None:
        next_rows = start + tl.arange(0, ROWS)
        ahead = load_tile(VALUES, next_rows, next_rows < count, inputs, PATCH.channels)

    for first in range(start, count, stride):
        rows = first + tl.arange(0, ROWS)
        present = rows < count
        if SCALE is not None:
            raw = ahead
            ahead = load_tile(VALUES, rows + stride, rows + stride < count, inputs, PATCH.channels)
        else:
            raw = load_patches(VALUES, rows, present, inputs, height, width, out_height, out_width, PATCH)
        active = operand(activate(raw, SCALE, SHIFT, inputs, PATCH.channels, RELU), DTYPE, PRECISION)
        by_input = tl.zeros([ROWS, COLUMNS], tl.float32)
        added: tl.tuple = ()
        for j in tl.static_range(len(outputs)):
            flow = operand(load_flow(FLOW, RAW, FACTORS, rows, present, outputs[j], OUTPUTS), DTYPE, PRECISION)
            added += (tl.dot(tl.trans(active), flow, by_matrix[j], input_precision=PRECISION),)
            if BY_INPUT is not None:
                by_input = tl.dot(flow, weights[j], by_input, input_precision=PRECISION)
        by_matrix = added
        if BY_INPUT is not None:
            if RELU:
                by_input = tl.where(active <= 0, 0.0, by_input)
            store_tile(BY_INPUT, rows, present, inputs, PATCH.channels, by_input)
            if SUMS is not None:
                total += halved(by_input)
            if SCALE is not None:
                total_by_raw += halved(by_input * raw.to(tl.float32))

    mine = BY_MATRIX + tl.program_id(1) * OUTPUTS * PATCH.values
    for j in tl.static_range(len(outputs)):
        store_tile(mine, outputs[j], outputs[j] < OUTPUTS, inputs, PATCH.values, tl.trans(by_matrix[j]))
    if SUMS is not None:
        store_sums(SUMS, inputs, PATCH.channels, total, total_by_raw)


@cache
def _choices(has_factors: bool, large_tiles: bool) -> list[Settings]:
    """With large tiles, the winners on an H200. Otherwise those that spill least, by `benchmarks/gpu_compile.py`."""
    if large_tiles:
        plain = [Settings(rows=64, columns=64, warps=4, stages=3), Settings(rows=64, columns=64, warps=4, stages=2)]
        with_factors = [plain[-1], Settings(rows=64, columns=128, warps=8, stages=3)]
    else:
        plain = [Settings(rows=32, columns=64, warps=4, stages=2), Settings(rows=32, columns=64, warps=8, stages=2)]
        with_factors = plain
    if not has_factors:
        return at_each_load(plain, (2, 1, 3))
    factors_first = [choice.replace(factors_first=True) for choice in plain]
    return at_each_load([*with_factors, *factors_first], (2, 1, 3))


class Multiplied(NamedTuple):
    """Only a 1x1 layer's input gets its gradient here."""

    place: int
    source: Maps
    matrix: Tensor
    conv: Conv

    def backward(self, flow: Flow, tape: Tape) -> Flow:
        source, patch = self.source, self.conv.patch
        count = pixels(flow.values)

        def work(settings: Settings) -> tuple[Flow, Tensor]:
            read = plain_flow(flow, tape) if settings.factors_first else flow
            columns = min(settings.columns, tile_width(patch.values))
            grid = tape.launcher.grid(settings, count, math.ceil(patch.values / columns))
            by_input = new_maps(source.values, source.values.shape) if self.conv.window.is_point else None
            sums = None if source.is_plain else new_sums(source.values, grid[1], patch.channels)
            parts = self.matrix.new_empty((grid[1], *self.matrix.shape), dtype=torch.float32)
            tape.launcher.launch(
                product_backward,
                grid,
                FLOW=read.values,
                RAW=read.raw,
                FACTORS=read.factors,
                MATRIX=self.matrix,
                VALUES=source.values,
                SCALE=source.scale,
                SHIFT=source.shift,
                BY_INPUT=by_input,
                BY_MATRIX=parts,
                SUMS=sums,
                count=count,
                height=source.values.shape[2],
                width=source.values.shape[3],
                out_height=flow.values.shape[2],
                out_width=flow.values.shape[3],
                RELU=source.relu,
                PATCH=patch,
                OUTPUTS=self.conv.outputs,
                PIECES=Pieces.covering(self.conv.outputs),
                PRECISION=tape.precision,
                ROWS=settings.rows,
                COLUMNS=columns,
                num_warps=settings.warps,
                num_stages=settings.stages,
            )
            onward = flow if by_input is None else Flow(by_input, sums)
            return onward, parts.sum(0)

        task = f"stage {self.place}: product, backward"
        large_tiles = tape.launcher.card.has_warp_groups and tape.operand_bytes == 2
        onward, by_matrix = tape.launcher.run(task, _choices(flow.factors is not None, large_tiles), work)
        tape.gradients[self.place, "filters"] = as_filters(by_matrix, self.conv)
        return onward


class Gathered(NamedTuple):
    """A gathered window. Its input is an image and seldom needs a gradient; cuDNN gives one when it does."""

    place: int
    product: Multiplied
    input_shape: torch.Size

    def backward(self, flow: Flow, tape: Tape) -> Flow:
        if (self.place, "filters") in tape.wanted:
            self.product.backward(flow, tape)
        if not tape.flows_before(self.place):
            return flow
        conv = self.product.conv
        filters = as_filters(self.product.matrix, conv).to(tape.dtype, memory_format=torch.channels_last)
        by_output = plain_flow(flow, tape).values
        by_input = conv2d_input(self.input_shape, filters, by_output, conv.window.stride, conv.window.padding)
        return Flow(by_input.contiguous(memory_format=torch.channels_last))
