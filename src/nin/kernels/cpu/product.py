"""Batches of small float32 matrix products, straight from their operands.

A BLAS repacks both operands at every call and cannot fetch the next pair ahead, which costs it a third of its rate.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nin.kernels.cpu.arrays import LANES, advanced, kernel, prefetch

_ROWS = 6  # of the output, whose sums stay in registers
_BLOCK = 256  # columns and depth at a time, so that this much of `b` stays in the cache
_LINE = 64
_MOST_AHEAD = 1 << 19  # bytes; more would push out what is in use


def _widths(features: str) -> tuple[int, ...]:
    """Columns at a time. Six rows of the first fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16."""
    return (64, 32, 16, LANES) if "+avx512f" in features else (16, LANES)


def _keep_rolled(module: ir.Module, back_edge: Any) -> None:
    """Unrolled, the inner loop runs out of registers for its pointers."""
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, module.add_metadata(["llvm.loop.unroll.disable"])
    back_edge.set_metadata("llvm.loop", loop)


@intrinsic
def _multiply(_: Any, a: Any, b: Any, c: Any, add: Any, sizes: Any) -> Any:
    """`c = a @ b`, or `+=`. Meanwhile the next three matrices, `sizes` bytes on and as long, come into the cache."""

    def emit(context: Any, code: Any, signature: Any, args: Any) -> None:
        first, second, out = (context.make_array(signature.args[i])(context, code, args[i]) for i in range(3))
        (rows, depth), (_, columns) = (cgutils.unpack_tuple(code, x.shape) for x in (first, out))
        (a_down, a_across), (b_down, _), (c_down, _) = (
            cgutils.unpack_tuple(code, x.strides) for x in (first, second, out)
        )
        index, lane = rows.type, ir.IntType(32)
        widths = _widths(context.codegen().magic_tuple()[2])

        def parts(whole: Any, part: Any) -> Any:
            return code.sdiv(code.add(whole, code.sub(part, index(1))), part)

        panels, ahead = code.mul(parts(rows, index(_ROWS)), parts(columns, index(widths[0]))), []
        for array, size in zip((first, second, out), cgutils.unpack_tuple(code, args[4]), strict=True):
            cursor = cgutils.alloca_once_value(code, advanced(code, array.data, index(1), size))
            ahead.append((cursor, parts(size, code.mul(panels, index(_LINE)))))

        def fetch_ahead() -> None:
            for cursor, lines in ahead:
                with cgutils.for_range(code, lines):
                    prefetch(code, code.load(cursor))
                    code.store(advanced(code, code.load(cursor), index(1), index(_LINE)), cursor)

        def panel(chosen: list[Any], left: Any, width: int) -> None:
            vector = ir.VectorType(ir.FloatType(), width)

            def lanes(array: Any, row: Any, down: Any) -> Any:
                return code.bitcast(code.gep(advanced(code, array.data, row, down), [left]), vector.as_pointer())

            def accumulate(total: Any, term: Any) -> None:
                code.store(code.fadd(code.load(total), term, flags=("contract",)), total)

            totals = [cgutils.alloca_once_value(code, vector(None)) for _ in chosen]
            with cgutils.for_range(code, depth) as step:
                across = code.load(lanes(second, step.index, b_down), align=4)
                for total, row in zip(totals, chosen, strict=True):
                    value = code.load(advanced(code, advanced(code, first.data, row, a_down), step.index, a_across))
                    value = code.insert_element(vector(None), value, lane(0))
                    value = code.shuffle_vector(value, value, ir.VectorType(lane, width)(None))
                    accumulate(total, code.fmul(value, across, flags=("contract",)))
                body = code.block
            _keep_rolled(code.module, body.terminator)
            with code.if_then(args[3]):
                for total, row in zip(totals, chosen, strict=True):
                    accumulate(total, code.load(lanes(out, row, c_down), align=4))
            for total, row in zip(totals, chosen, strict=True):
                code.store(code.load(total), lanes(out, row, c_down), align=4)

        with cgutils.for_range_slice(code, index(0), rows, index(_ROWS)) as (top, _):
            # Rows past the end repeat the last one, and store what it stores.
            last, chosen = code.sub(rows, index(1)), [code.add(top, index(i)) for i in range(_ROWS)]
            chosen = [code.select(code.icmp_signed("<", row, last), row, last) for row in chosen]
            start = index(0)
            for width in widths:
                stop = code.and_(columns, index(-width))
                with cgutils.for_range_slice(code, start, stop, index(width)) as (left, _):
                    fetch_ahead()
                    panel(chosen, left, width)
                start = stop

    return types.none(a, b, c, types.boolean, sizes), emit


@kernel("void(float32[:, :, :], float32[:, :, :], float32[:, :, :], boolean)")
def product(a: np.ndarray, b: np.ndarray, c: np.ndarray, add: bool) -> None:
    """`c[i] = a[i] @ b[i]`, or `+=`. The rows of `b` and `c` are contiguous, and a multiple of `LANES` long."""
    sizes = a.strides[0], b.strides[0], c.strides[0]
    for i in range(len(a)):
        ahead = sizes if i + 1 < len(a) and sum(sizes) <= _MOST_AHEAD else (0, 0, 0)
        for left in range(0, c.shape[2], _BLOCK):
            for k in range(0, a.shape[2], _BLOCK):
                across, deep = slice(left, left + _BLOCK), slice(k, k + _BLOCK)
                _multiply(a[i, :, deep], b[i, deep, across], c[i, :, across], add or k > 0, ahead)
                ahead = 0, 0, 0
