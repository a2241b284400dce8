"""What every kernel does with a tile: some pixels as its rows, and some channels as its columns.

Upper-case names are pointers and constants. A pointer that is None leaves its part out of the compiled kernel.
"""

from typing import TypeAlias

import triton
import triton.language as tl

# To Triton all three are tensors.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor  # or one row or column of a tile


@triton.jit
def load_tile(MAPS: Pointer, rows: Tile, present: Tile, columns: Tile, WIDTH: tl.constexpr) -> Tile:
    """Zero in the rows that are not `present`, and past the last column."""
    inside = present[:, None] & (columns < WIDTH)[None, :]
    return tl.load(MAPS + rows[:, None] * WIDTH + columns[None, :], inside, 0)


@triton.jit
def store_tile(MAPS: Pointer, rows: Tile, present: Tile, columns: Tile, WIDTH: tl.constexpr, tile: Tile) -> None:
    inside = present[:, None] & (columns < WIDTH)[None, :]
    tl.store(MAPS + rows[:, None] * WIDTH + columns[None, :], tile.to(MAPS.dtype.element_ty), inside)


@triton.jit
def load_vector(VECTOR: Pointer, columns: Tile, WIDTH: tl.constexpr) -> Tile:
    return tl.load(VECTOR + columns, columns < WIDTH, 0).to(tl.float32)


@triton.jit
def store_sums(SUMS: Pointer, columns: Tile, WIDTH: tl.constexpr, first: Tile, second: Tile) -> None:
    """This program's part of two sums: those of the columns of two tiles."""
    mine = SUMS + tl.program_id(1) * 2 * WIDTH + columns
    tl.store(mine, tl.sum(first, 0), columns < WIDTH)
    tl.store(mine + WIDTH, tl.sum(second, 0), columns < WIDTH)


@triton.jit
def larger(a: Tile, b: Tile) -> Tile:
    """A NaN wins, as in PyTorch. Otherwise a run that diverged would look healthy."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def activate(
    tile: Tile, SCALE: Pointer, SHIFT: Pointer, columns: Tile, WIDTH: tl.constexpr, RELU: tl.constexpr
) -> Tile:
    """What the stored values of `Maps` stand for."""
    if SCALE is not None:
        tile = tile.to(tl.float32) * load_vector(SCALE, columns, WIDTH)[None, :]
    if SHIFT is not None:
        tile = tile.to(tl.float32) + load_vector(SHIFT, columns, WIDTH)[None, :]
        if RELU:
            tile = larger(tile, 0.0)
    return tile


@triton.jit
def load_flow(
    FLOW: Pointer, RAW: Pointer, FACTORS: Pointer, rows: Tile, present: Tile, columns: Tile, WIDTH: tl.constexpr
) -> Tile:
    """What the stored values of a `Flow` stand for."""
    flow = load_tile(FLOW, rows, present, columns, WIDTH)
    if FACTORS is not None:
        raw = load_tile(RAW, rows, present, columns, WIDTH)
        flow = flow.to(tl.float32) * load_vector(FACTORS, columns, WIDTH)[None, :]
        flow += raw.to(tl.float32) * load_vector(FACTORS + WIDTH, columns, WIDTH)[None, :]
        flow += load_vector(FACTORS + 2 * WIDTH, columns, WIDTH)[None, :]
        flow = tl.where(present[:, None], flow, 0.0)
    return flow


@triton.jit
def locate(rows: Tile, height: Scalar, width: Scalar) -> tl.tuple:
    """The image, the row and the column of each pixel."""
    line = rows // width
    return line // height, line % height, rows % width


@triton.jit
def share_in_average(y: Tile, x: Tile, height: Scalar, width: Scalar, WINDOW: tl.constexpr) -> Tile:
    """What each value counts for in the average at (y, x): one over the number of its taps that lie inside the map."""
    top = y * WINDOW.down - WINDOW.above
    left = x * WINDOW.across - WINDOW.beside
    tall = tl.minimum(top + WINDOW.tall, height) - tl.maximum(top, 0)
    wide = tl.minimum(left + WINDOW.wide, width) - tl.maximum(left, 0)
    return 1.0 / tl.maximum(tall * wide, 1)


def columns_for(channels: int) -> int:
    """The width of a tile that leaves few of its columns idle."""
    if channels % 64 == 0:
        return 64
    return min(32, power_of_two(channels))


def power_of_two(count: int) -> int:
    """The least one that holds `count`. Triton's own function costs ten microseconds a call."""
    return 1 << (count - 1).bit_length()
