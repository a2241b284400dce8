"""A convolution as a matrix product: each output pixel's patch is one row, gathered as it is loaded."""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nin.kernels.gpu.forms import Conv, Patch
from nin.kernels.gpu.tape import Tape, new_maps, pixels
from nin.kernels.gpu.tiles import Pointer, Scalar, Tile, load_tile, locate, power_of_two, store_tile

_LEAST_PIECE = 16  # that a tensor core multiplies


def tile_width(width: int) -> int:
    """The narrowest tile of a product that holds so many columns."""
    return power_of_two(max(width, _LEAST_PIECE))


@dataclass(frozen=True)
class Pieces:
    """A tile's sides are powers of two, so a width is covered by one or two tiles: 192 by 128 and 64."""

    first: int
    second: int  # or zero

    @classmethod
    @cache
    def covering(cls, width: int) -> "Pieces":
        whole = tile_width(width)
        half = whole // 2
        rest = tile_width(width - half)
        return cls(half, rest) if rest < half else cls(whole, 0)

    @property
    def total(self) -> int:
        return self.first + self.second


@triton.jit
def columns_of(start: Scalar, PIECES: tl.constexpr) -> tl.tuple:
    """The columns of each piece, in a tuple."""
    columns: tl.tuple = (start + tl.arange(0, PIECES.first),)
    if PIECES.second:
        columns += (start + PIECES.first + tl.arange(0, PIECES.second),)
    return columns


@triton.jit
def operand(tile: Tile, DTYPE: tl.constexpr, PRECISION: tl.constexpr) -> Tile:
    """A tile that is ready for `tl.dot`. TF32 would cut the last 13 bits off, and so shrink every product: round."""
    tile = tile.to(DTYPE)
    if tile.dtype == tl.float32 and PRECISION == "tf32":
        rounded = (tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        tile = tl.where(tile == tile, rounded.to(tl.float32, bitcast=True), tile)
    return tile


@triton.jit
def halved(tile: Tile) -> Tile:
    """A product's tile with half the rows and the same column sums.

    Each thread holds the two rows that are added, 8 apart. A whole sum would pass between the threads at every tile.
    """
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    pairs = tl.reshape(tile, [ROWS // 16, 2, 8, COLUMNS])
    return tl.reshape(tl.sum(pairs, 1), [ROWS // 2, COLUMNS])


@triton.jit
def load_patches(
    VALUES: Pointer,
    rows: Tile,
    present: Tile,
    columns: Tile,
    height: Scalar,
    width: Scalar,
    out_height: Scalar,
    out_width: Scalar,
    PATCH: tl.constexpr,
) -> Tile:
    """Some columns of the patches under the output's pixels `rows`, with zeros beyond the edge of the map."""
    WINDOW: tl.constexpr = PATCH.window
    if WINDOW.is_point:
        patches = load_tile(VALUES, rows, present, columns, PATCH.channels)
    else:
        image, y, x = locate(rows, out_height, out_width)
        top = y * WINDOW.down - WINDOW.above
        left = x * WINDOW.across - WINDOW.beside
        tap = columns // PATCH.channels
        tap_y = top[:, None] + (tap // WINDOW.wide)[None, :]
        tap_x = left[:, None] + (tap % WINDOW.wide)[None, :]
        inside = present[:, None] & (columns < PATCH.values)[None, :]
        inside = inside & (tap_y >= 0) & (tap_y < height) & (tap_x >= 0) & (tap_x < width)
        corner = ((image * height + top) * width + left) * PATCH.channels
        from_corner = (tap // WINDOW.wide * width + tap % WINDOW.wide) * PATCH.channels + columns % PATCH.channels
        patches = tl.load(VALUES + corner[:, None] + from_corner[None, :], inside, 0)
    return patches


@triton.jit(do_not_specialize=["count", "width", "out_width"])
def spread_rows(
    IMAGES: Pointer,
    SPREAD: Pointer,
    count: Scalar,
    width: Scalar,
    out_width: Scalar,
    THIN: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    # All the images' rows count as those of one tall image, since this window is one row high.
    runs = load_patches(IMAGES, rows, rows < count, columns, count, width, count, out_width, THIN)
    store_tile(SPREAD, rows, rows < count, columns, RUN, runs)


def as_patches(x: Tensor, conv: Conv, tape: Tape) -> Tensor:
    """`x` as the maps that `conv.patch` lies on."""
    if not conv.is_thin:
        return x.to(tape.dtype)
    images, _, height, width = x.shape
    run = conv.patch.channels
    out_width = conv.window.size_after((height, width))[1]
    spread = new_maps(x, (images, run, height, out_width), tape.dtype)
    columns = power_of_two(run)
    rows = 1024 // columns
    tape.launcher.launch(
        spread_rows,
        (math.ceil(pixels(spread) / rows),),
        IMAGES=x,
        SPREAD=spread,
        count=pixels(spread),
        width=width,
        out_width=out_width,
        THIN=Patch(replace(conv.window, tall=1, down=1, above=0), conv.inputs),
        RUN=run,
        ROWS=rows,
        COLUMNS=columns,
    )
    return spread


def as_matrix(filters: Tensor, conv: Conv) -> Tensor:
    """A row for each output, in the order of a patch's values."""
    rows = filters.permute(0, 2, 3, 1).flatten(2)
    if conv.is_thin:
        rows = F.pad(rows, (0, conv.patch.channels - rows.shape[2]))
    return rows.flatten(1).contiguous()


def as_filters(matrix: Tensor, conv: Conv) -> Tensor:
    """The inverse of `as_matrix`."""
    rows = matrix.unflatten(1, (conv.window.tall, -1))[:, :, : conv.window.wide * conv.inputs]
    return rows.unflatten(2, (conv.window.wide, conv.inputs)).permute(0, 3, 1, 2)
