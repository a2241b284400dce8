"""Winograd's transforms between images and tiles.

A tile yields 4x4 outputs: of a 3x3 window from 6x6 products in place of 144, or of a 5x5 from 8x8 in place of 400.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nin.kernels.cpu.arrays import LANES, advanced, features, lanes_at, load, prefetch, store, strided_kernel

STEP = 4
# Interpolation points by the tile's side, with infinity as the last. They round less than the textbook's integers.
_POINTS = {6: (0.0, 0.625, -0.625, 1.5, -1.5), 8: (0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -2.0)}


def _evaluation(tile: int, terms: int) -> np.ndarray:
    """The matrix that takes a polynomial's coefficients to its values at the tile's points."""
    return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])


@intrinsic(prefer_literal=True)
def _transform(_: Any, of: Any, by: Any, way: Any, wide: Any, image: Any, corner: Any, cells: Any, spare: Any) -> Any:
    """`cells = M patch M'` in every channel, or back, `patch += M' cells M` (`=` where patches do not overlap).

    The patch starts at `corner` of the image. Its pixels outside the image are the row `spare`. The code is
    emitted directly since LLVM does not vectorise a loop over so many pointers that might alias.
    """
    tile, side, back, lanes = (setting.literal_value for setting in (of, by, way, wide))
    matrix = np.linalg.inv(_evaluation(tile, tile)).T.round(12) if side == tile else _evaluation(tile, side)
    matrix = matrix.T if back else matrix
    vector, fast = ir.VectorType(ir.FloatType(), lanes), ("contract",)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        picture, grid, outside = (context.make_array(signature.args[i])(context, b, args[i]) for i in (4, 6, 7))
        height, width, channels = cgutils.unpack_tuple(b, picture.shape)
        (top, left), index = cgutils.unpack_tuple(b, args[5]), height.type

        def pixel(array: Any, y: Any, x: Any) -> Any:
            down, across, _ = cgutils.unpack_tuple(b, array.strides)
            return advanced(b, advanced(b, array.data, y, down), x, across)

        def patch_pixel(i: int, j: int) -> Any:
            y, x = b.add(top, index(i)), b.add(left, index(j))
            inside = b.and_(b.icmp_unsigned("<", y, height), b.icmp_unsigned("<", x, width))
            return b.select(inside, pixel(picture, y, x), outside.data)

        def dot(weights: np.ndarray, values: Any) -> Any:
            terms = [(float(w), v) for w, v in zip(weights, values, strict=True) if w]
            total, *rest = (v if w == 1 else b.fmul(v, vector([w] * lanes), flags=fast) for w, v in terms)
            for term in rest:
                total = b.fadd(total, term, flags=fast)
            return total

        patch = [[patch_pixel(i, j) for j in range(side)] for i in range(side)]
        plane = b.extract_value(grid.strides, 0)
        cells = [[advanced(b, grid.data, index(tile * i + j), plane) for j in range(tile)] for i in range(tile)]
        source, target = (cells, patch) if back else (patch, cells)
        with cgutils.for_range_slice(b, index(0), channels, index(lanes)) as (channel, _):
            last = b.sub(channels, index(lanes))
            channel = b.select(b.icmp_signed("<", channel, last), channel, last)
            for row in cells:  # the next tile: a processor does not follow so many streams by itself
                for pointer in row:
                    prefetch(b, b.gep(pointer, [b.add(channel, channels)]))
            half = []
            for row in source:
                values = [load(b, lanes_at(b, pointer, channel, lanes)) for pointer in row]
                half.append([dot(weights, values) for weights in matrix])
            for j, column in enumerate(zip(*half, strict=True)):
                for i, weights in enumerate(matrix):
                    value, pointer = dot(weights, column), lanes_at(b, target[i][j], channel, lanes)
                    if back and side == tile:
                        value = b.fadd(value, load(b, pointer), flags=fast)
                    store(b, value, pointer)

    return types.none(of, by, way, wide, image, corner, cells, spare), emit


def transform(tile: int, side: int, back: bool, channels: int) -> Callable[[np.ndarray, np.ndarray], None]:
    """The kernel that takes the patches of NHWC images to tiles (cell, patch, channel), or the other way `back`.

    A patch's `side` is the tile's for a convolution's input, `STEP` for its output, and the window for its filters.
    """
    # The last vector of channels may overlap the one before, unless the kernel adds to what it finds.
    wide = channels % (2 * LANES) == 0 if back and side == tile else channels > LANES
    return _kernel(tile, side, back, 2 * LANES if wide and "+avx512f" in features() else LANES)


@cache
def _kernel(tile: int, side: int, back: bool, lanes: int) -> Callable[[np.ndarray, np.ndarray], None]:
    margin, step = ((tile - STEP) // 2, STEP) if side == tile else (0, side)

    def apply(images: np.ndarray, tiles: np.ndarray) -> None:
        count, height, width, channels = images.shape
        spare = np.zeros(channels, images.dtype)
        t = 0
        for n in range(count):
            image = images[n]
            for top in range(-margin, height - margin, step):
                for left in range(-margin, width - margin, step):
                    _transform(tile, side, back, lanes, image, (top, left), tiles[:, t], spare)
                    t += 1

    apply.__qualname__ = f"transform_{tile}_{side}_{back}_{lanes}"  # a cache file each, or processes may mix them up
    return strided_kernel(apply)
