"""The mlpconv's forward pass: up to three layers at once, with the weights and the hidden maps kept on the chip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import triton
import triton.language as tl
from torch import Tensor

from nin.kernels.gpu.forms import Conv, Form, Patch, Step
from nin.kernels.gpu.launch import at_each_load
from nin.kernels.gpu.norm import Shifted
from nin.kernels.gpu.patches import Pieces, as_matrix, as_patches, columns_of, halved, load_patches, operand, tile_width
from nin.kernels.gpu.product_backward import Gathered, Multiplied
from nin.kernels.gpu.tape import Maps, Tape, new_maps, new_sums
from nin.kernels.gpu.tiles import (
    Pointer,
    Scalar,
    Tile,
    activate,
    larger,
    load_tile,
    load_vector,
    store_sums,
    store_tile,
)
from nin.kernels.gpu.verdicts import Settings

# Of a layer's inputs or outputs for one pixel: 256 channels in 16 bits. A wider layer spills, so cuDNN takes it.
_WIDEST_BYTES = 512
_MOST_LAYERS = 3
_WEIGHTS_PART = 0.65  # of a program's shared memory. The tiles of pixels need the rest.

# The winners on an H200, and those that spill least on older cards. The last of each needs the least shared memory.
_CHAINED = [
    Settings(rows=64, columns=256, warps=4, stages=2),
    Settings(rows=128, columns=256, warps=8, stages=2),
    Settings(rows=32, columns=256, warps=4, stages=1),
]
_ALONE = [
    Settings(rows=64, columns=256, warps=4, stages=2),
    Settings(rows=128, columns=256, warps=8, stages=3),
    Settings(rows=64, columns=64, warps=4, stages=4),
    Settings(rows=64, columns=64, warps=4, stages=2),
]


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    pieces: Pieces  # of the outputs that one program computes
    rectified: bool  # it adds its bias and applies its ReLU itself


@dataclass(frozen=True)
class Chain:
    """What one launch computes."""

    patch: Patch
    pieces: Pieces  # of the patch
    layers: tuple[Layer, ...]
    precision: str


@triton.jit
def _own_outputs(CHAIN: tl.constexpr, N: tl.constexpr) -> tl.tuple:
    PIECES: tl.constexpr = CHAIN.layers[N].pieces
    return columns_of(tl.program_id(0) * PIECES.total, PIECES)


@triton.jit
def _load_weights(
    MATRIX: Pointer, inputs: tl.tuple, outputs: tl.tuple, CHAIN: tl.constexpr, N: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """A block for each piece of layer N's outputs, and within that for each piece of its inputs."""
    LAYER: tl.constexpr = CHAIN.layers[N]
    PRECISION: tl.constexpr = CHAIN.precision
    blocks: tl.tuple = ()
    for j in tl.static_range(len(outputs)):
        for i in tl.static_range(len(inputs)):
            block = load_tile(MATRIX, outputs[j], outputs[j] < LAYER.outputs, inputs[i], LAYER.inputs)
            blocks += (tl.trans(operand(block, DTYPE, PRECISION)),)
    return blocks


@triton.jit
def _through(
    tiles: tl.tuple,
    blocks: tl.tuple,
    BIAS: Pointer,
    outputs: tl.tuple,
    CHAIN: tl.constexpr,
    N: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Layer N's outputs in float32, piece by piece."""
    LAYER: tl.constexpr = CHAIN.layers[N]
    PRECISION: tl.constexpr = CHAIN.precision
    results: tl.tuple = ()
    for j in tl.static_range(len(outputs)):
        result = tl.zeros([tiles[0].shape[0], outputs[j].shape[0]], tl.float32)
        if BIAS is not None:
            result += load_vector(BIAS, outputs[j], LAYER.outputs)[None, :]
        for i in tl.static_range(len(tiles)):
            tile = operand(tiles[i], DTYPE, PRECISION)
            result = tl.dot(tile, blocks[j * len(tiles) + i], result, input_precision=PRECISION)
        if LAYER.rectified:
            result = larger(result, 0.0)
        results += (result,)
    return results


@triton.jit(do_not_specialize=["count", "height", "width", "out_height", "out_width"])
def product_forward(
    VALUES: Pointer,
    SCALE: Pointer,
    SHIFT: Pointer,
    MATRICES: tl.tuple,
    BIASES: tl.tuple,
    RESULTS: tl.tuple,
    SUMS: Pointer,
    count: Scalar,
    height: Scalar,
    width: Scalar,
    out_height: Scalar,
    out_width: Scalar,
    RELU: tl.constexpr,
    CHAIN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """MATRICES, BIASES and RESULTS have an entry for each layer. Programs may share out a lone layer's outputs."""
    DTYPE: tl.constexpr = VALUES.dtype.element_ty
    PATCH: tl.constexpr = CHAIN.patch
    PIECES: tl.constexpr = CHAIN.pieces
    DEPTH: tl.constexpr = len(MATRICES)
    columns: tl.tuple = (columns_of(0, PIECES),)  # of the input, and then of each layer's output
    weights: tl.tuple = ()
    for n in tl.static_range(DEPTH):
        columns += (_own_outputs(CHAIN, n),)
        weights += (_load_weights(MATRICES[n], columns[n], columns[n + 1], CHAIN, n, DTYPE),)
    if SUMS is not None:
        totals = [tl.zeros([ROWS // 2, piece.shape[0]], SUMS.dtype.element_ty) for piece in columns[DEPTH]]
        squares = totals

    for first in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        rows = first + tl.arange(0, ROWS)
        present = rows < count
        tiles: tl.tuple = ()
        for i in tl.static_range(len(columns[0])):
            tile = load_patches(VALUES, rows, present, columns[0][i], height, width, out_height, out_width, PATCH)
            tiles += (activate(tile, SCALE, SHIFT, columns[0][i], PATCH.channels, RELU),)
        for n in tl.static_range(DEPTH):
            tiles = _through(tiles, weights[n], BIASES[n], columns[n + 1], CHAIN, n, DTYPE)
            if RESULTS[n] is not None:
                for j in tl.static_range(len(tiles)):
                    store_tile(RESULTS[n], rows, present, columns[n + 1][j], CHAIN.layers[n].outputs, tiles[j])
        if SUMS is not None:
            totals, squares = _add_sums(totals, squares, tiles, present)

    if SUMS is not None:
        for j in tl.static_range(len(totals)):
            store_sums(SUMS, columns[DEPTH][j], CHAIN.layers[DEPTH - 1].outputs, totals[j], squares[j])


@triton.jit
def _add_sums(totals: tl.tuple, squares: tl.tuple, tiles: tl.tuple, present: Tile) -> tl.tuple:
    new_totals: tl.tuple = ()
    new_squares: tl.tuple = ()
    for j in tl.static_range(len(tiles)):
        counted = tl.where(present[:, None], tiles[j], 0.0).to(totals[j].dtype)
        new_totals += (totals[j] + halved(counted),)
        new_squares += (squares[j] + halved(counted * counted),)
    return new_totals, new_squares


def fits(conv: Conv, tape: Tape) -> bool:
    return max(conv.patch.values, conv.outputs) * tape.operand_bytes <= _WIDEST_BYTES


def rectifies(form: Form) -> bool:
    """Whether the ReLU comes straight after the convolution, so that the product can apply it."""
    return form.relu and not form.norm and form.pool is None


def chain_length(steps: Sequence[Step], tape: Tape) -> int:
    """How many stages from the front one launch can take."""
    length = 1
    for before, after in pairwise(steps[:_MOST_LAYERS]):
        ends_there = not rectifies(before.form) or before.form.drops or before.form.mean
        conv = after.form.conv
        if ends_there or conv is None or not conv.window.is_point or not fits(conv, tape):
            break
        if _weight_bytes(steps[: length + 1], tape) > _WEIGHTS_PART * tape.launcher.card.shared_bytes:
            break
        length += 1
    return length


def _convs(steps: Sequence[Step]) -> list[Conv]:
    return [step.form.conv for step in steps if step.form.conv]


def _weight_bytes(steps: Sequence[Step], tape: Tape) -> int:
    sides = [(Pieces.covering(conv.patch.values), Pieces.covering(conv.outputs)) for conv in _convs(steps)]
    return sum(inputs.total * outputs.total for inputs, outputs in sides) * tape.operand_bytes


@cache
def _choices(layers: int, outputs: int) -> list[Settings]:
    if layers > 1:
        return at_each_load(_CHAINED, (1, 2))
    distinct = dict.fromkeys(choice.replace(columns=min(choice.columns, tile_width(outputs))) for choice in _ALONE)
    return at_each_load(list(distinct), (2, 1, 4))


def multiply(maps: Maps, steps: Sequence[Step], tape: Tape) -> tuple[Maps, Tensor | None]:
    """The convolutions of a chain of stages, and the sums of the last if batch norm is about to measure it.

    A window can only read plain maps. A 1x1 layer activates what it reads.
    """
    convs, last = _convs(steps), steps[-1].form
    patch = convs[0].patch
    source = maps._replace(values=as_patches(maps.values, convs[0], tape))
    images, _, height, width = source.values.shape
    out_height, out_width = patch.window.size_after((height, width))
    count = images * out_height * out_width
    matrices = tuple(as_matrix(step.filters, conv) for step, conv in zip(steps, convs, strict=True))

    def work(settings: Settings) -> tuple[list[Tensor | None], Tensor | None]:
        layers, results = [], []
        for step, conv in zip(steps, convs, strict=True):
            pieces = Pieces.covering(min(conv.outputs, settings.columns))
            layers.append(Layer(conv.patch.values, conv.outputs, pieces, rectifies(step.form)))
            stored = tape.keeps or step is steps[-1]
            results.append(new_maps(source.values, (images, conv.outputs, out_height, out_width)) if stored else None)
        grid = tape.launcher.grid(settings, count, math.ceil(last.width / settings.columns))
        measured = last.measures and last.pool is None
        sums = new_sums(source.values, grid[1], last.width, tape.exact) if measured else None
        tape.launcher.launch(
            product_forward,
            grid,
            VALUES=source.values,
            SCALE=source.scale,
            SHIFT=source.shift,
            MATRICES=matrices,
            BIASES=tuple(step.weights.bias if rectifies(step.form) else None for step in steps),
            RESULTS=tuple(results),
            SUMS=sums,
            count=count,
            height=height,
            width=width,
            out_height=out_height,
            out_width=out_width,
            RELU=source.relu,
            CHAIN=Chain(patch, Pieces.covering(patch.values), tuple(layers), tape.precision),
            ROWS=settings.rows,
            num_warps=settings.warps,
            num_stages=settings.stages,
        )
        return results, sums

    results, sums = tape.launcher.run(f"stage {steps[0].place}: product", _choices(len(steps), last.width), work)
    for step, conv, matrix, result in zip(steps, convs, matrices, results, strict=True):
        if result is None:
            continue
        entry = Multiplied(step.place, source, matrix, conv)
        tape.record(entry if conv.window.is_point else Gathered(step.place, entry, maps.values.shape))
        if rectifies(step.form):
            tape.record(Shifted(step.place))
        source = Maps(result, relu=rectifies(step.form))
        tape.launcher.made(step.place, result, source.relu)
    return source, sums
