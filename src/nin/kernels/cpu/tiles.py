"""Winograd's transforms between images and 6x6 tiles.

A tile yields 4x4 outputs of a 3x3 window, or 2x2 outputs of a 5x5 window, from 36 products in place of 144 or 100.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nin.kernels.cpu.arrays import LANES, advanced, kernel, prefetch

TILE = 6
# Interpolation points, with infinity as the sixth. They round less than the textbook's 0, 1, -1, 2, -2.
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)


def evaluation(terms: int) -> np.ndarray:
    """The matrix that takes a polynomial's coefficients to its values at the six points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# By the side of the patch that they take to a tile: the input's 6, or the output's 4 or 2.
_TO_TILE = {TILE: np.linalg.inv(evaluation(TILE)).T.round(12), 4: evaluation(4), 2: evaluation(2)}


@intrinsic(prefer_literal=True)
def _transform(_: Any, side: Any, back: Any, image: Any, top: Any, left: Any, tile: Any, spare: Any) -> Any:
    """`tile = M patch M'` in every channel, or with `back`, `patch += M' tile M` (`=` where patches do not overlap).

    The patch has its corner at `top`, `left` of the image. Its pixels outside the image are the row `spare`. The code
    is emitted directly since LLVM does not vectorise a loop over 72 pointers that might alias.
    """
    matrix = _TO_TILE[side.literal_value].T if back.literal_value else _TO_TILE[side.literal_value]
    vector, fast = ir.VectorType(ir.FloatType(), LANES), ("contract",)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        picture, grid, outside = (context.make_array(signature.args[i])(context, b, args[i]) for i in (2, 5, 6))
        height, width, channels = cgutils.unpack_tuple(b, picture.shape)
        index = height.type

        def pixel(array: Any, y: Any, x: Any) -> Any:
            down, across, _ = cgutils.unpack_tuple(b, array.strides)
            return advanced(b, advanced(b, array.data, y, down), x, across)

        def patch_pixel(i: int, j: int) -> Any:
            y, x = b.add(args[3], index(i)), b.add(args[4], index(j))
            inside = b.and_(b.icmp_unsigned("<", y, height), b.icmp_unsigned("<", x, width))
            return b.select(inside, pixel(picture, y, x), outside.data)

        def dot(weights: np.ndarray, values: Any) -> Any:
            terms = [(float(w), v) for w, v in zip(weights, values, strict=True) if w]
            total, *rest = (v if w == 1 else b.fmul(v, vector([w] * LANES), flags=fast) for w, v in terms)
            for term in rest:
                total = b.fadd(total, term, flags=fast)
            return total

        patch = [[patch_pixel(i, j) for j in range(side.literal_value)] for i in range(side.literal_value)]
        plane = b.extract_value(grid.strides, 0)
        cells = [[advanced(b, grid.data, index(TILE * i + j), plane) for j in range(TILE)] for i in range(TILE)]
        source, target = (cells, patch) if back.literal_value else (patch, cells)
        with cgutils.for_range_slice(b, index(0), channels, index(LANES)) as (channel, _):

            def lanes(pointer: Any) -> Any:
                return b.bitcast(b.gep(pointer, [channel]), vector.as_pointer())

            for row in cells:  # the next tile: a processor does not follow 36 streams by itself
                for pointer in row:
                    prefetch(b, b.gep(pointer, [b.add(channel, channels)]))
            half = []
            for row in source:
                values = [b.load(lanes(pointer), align=4) for pointer in row]
                half.append([dot(weights, values) for weights in matrix])
            for j, column in enumerate(zip(*half, strict=True)):
                for i, weights in enumerate(matrix):
                    value, pointer = dot(weights, column), lanes(target[i][j])
                    if back.literal_value and side.literal_value == TILE:
                        value = b.fadd(value, b.load(pointer, align=4), flags=fast)
                    b.store(value, pointer, align=4)

    return types.none(side, back, image, types.intp, types.intp, tile, spare), emit


@kernel("void(float32[:, :, :, ::1], float32[:, :, :], intp, intp, boolean)")
def transform(images: np.ndarray, tiles: np.ndarray, side: int, step: int, back: bool) -> None:
    """Take the patches of NHWC `images`, `step` apart, to `tiles` (36, patch, channel), or the other way `back`."""
    count, height, width, channels = images.shape
    margin = (side - step) // 2
    spare = np.zeros(channels, np.float32)
    t = 0
    for n in range(count):
        image = images[n]
        if back and side == TILE:
            image.reshape(-1)[:] = 0
        for top in range(-margin, height - margin, step):
            for left in range(-margin, width - margin, step):
                tile = tiles[:, t]
                t += 1
                if side == TILE and back:
                    _transform(6, True, image, top, left, tile, spare)
                elif side == TILE:
                    _transform(6, False, image, top, left, tile, spare)
                elif side == 4 and back:
                    _transform(4, True, image, top, left, tile, spare)
                elif side == 4:
                    _transform(4, False, image, top, left, tile, spare)
                elif back:
                    _transform(2, True, image, top, left, tile, spare)
                else:
                    _transform(2, False, image, top, left, tile, spare)
