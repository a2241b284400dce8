"""Batches of small matrix products, straight from their operands.

A BLAS repacks both operands at every call and cannot fetch the next pair ahead, which costs it a third of its rate.
Operands are float32, or uint32 that hold two bfloat16 neighbours along the summed axis, which run twice as fast.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nin.kernels.cpu.arrays import (
    LANES,
    advanced,
    features,
    inlined_kernel,
    lanes_at,
    load,
    prefetch,
    store,
    strided_kernel,
)

_ROWS = 6  # of the output, whose sums stay in registers
_BLOCK = 256  # columns and depth at a time, so that this much of `b` stays in the cache
_LINE = 64
_MOST_AHEAD = 1 << 19  # bytes; more would push out what is in use
_FUSED = ("contract",)


def _shapes() -> tuple[tuple[int, int], ...]:
    """Registers across, and lanes in each. Six rows of the first fill 24 of AVX-512's 32, or 12 of AVX2's 16."""
    return ((4, 16), (2, 16), (1, 16), (1, LANES)) if "+avx512f" in features() else ((2, LANES), (1, LANES))


def _multiply_add(code: Any, total: Any, x: Any, y: Any) -> Any:
    if x.type == total.type:
        return code.fadd(total, code.fmul(x, y, flags=_FUSED), flags=_FUSED)
    if "+avx512bf16" in features():
        kind, name = ir.FunctionType(total.type, [total.type, x.type, y.type]), "llvm.x86.avx512bf16.dpbf16ps"
        return code.call(
            cgutils.get_or_insert_function(code.module, kind, f"{name}.{32 * x.type.count}"), [total, x, y]
        )
    for half in (lambda v: code.shl(v, v.type(16)), lambda v: code.and_(v, v.type(-1 << 16))):
        total = _multiply_add(code, total, *(code.bitcast(half(v), total.type) for v in (x, y)))
    return total


def _keep_rolled(module: ir.Module, back_edge: Any) -> None:
    """Unrolled, the inner loop runs out of registers for its pointers."""
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, module.add_metadata(["llvm.loop.unroll.disable"])
    back_edge.set_metadata("llvm.loop", loop)


@intrinsic
def _multiply(_: Any, a: Any, b: Any, c: Any, add: Any, ahead: Any) -> Any:
    """`c = a @ b`, or `+=`. Meanwhile the (address, bytes) spans of `ahead` come into the cache."""

    def emit(context: Any, code: Any, signature: Any, args: Any) -> None:
        first, second, out = (context.make_array(signature.args[i])(context, code, args[i]) for i in range(3))
        (rows, depth), (_, columns) = (cgutils.unpack_tuple(code, x.shape) for x in (first, out))
        (a_down, a_across), (b_down, _), (c_down, _) = (
            cgutils.unpack_tuple(code, x.strides) for x in (first, second, out)
        )
        index, lane, shapes = rows.type, ir.IntType(32), _shapes()

        def parts(whole: Any, part: Any) -> Any:
            return code.sdiv(code.add(whole, code.sub(part, index(1))), part)

        panels, streams = code.mul(parts(rows, index(_ROWS)), parts(columns, index(shapes[0][0] * shapes[0][1]))), []
        for span in cgutils.unpack_tuple(code, args[4]):
            address, size = cgutils.unpack_tuple(code, span)
            cursor = cgutils.alloca_once_value(code, code.inttoptr(address, cgutils.voidptr_t))
            streams.append((cursor, parts(size, code.mul(panels, index(_LINE)))))

        def fetch_ahead() -> None:
            for cursor, lines in streams:
                with cgutils.for_range(code, lines):
                    prefetch(code, code.load(cursor))
                    code.store(advanced(code, code.load(cursor), index(1), index(_LINE)), cursor)
                    body = code.block
                _keep_rolled(code.module, body.terminator)

        def panel(chosen: list[Any], left: Any, registers: int, lanes: int) -> None:
            def line(array: Any, row: Any, down: Any) -> list[Any]:
                start = code.gep(advanced(code, array.data, row, down), [left])
                return [lanes_at(code, start, index(i * lanes), lanes) for i in range(registers)]

            zero = ir.VectorType(ir.FloatType(), lanes)(None)
            totals = [[cgutils.alloca_once_value(code, zero) for _ in range(registers)] for _ in chosen]
            with cgutils.for_range(code, depth) as step:
                across = [code.load(pointer, align=1) for pointer in line(second, step.index, b_down)]
                for sums, row in zip(totals, chosen, strict=True):
                    value = code.load(advanced(code, advanced(code, first.data, row, a_down), step.index, a_across))
                    value = code.insert_element(across[0].type(None), value, lane(0))
                    value = code.shuffle_vector(value, value, ir.VectorType(lane, lanes)(None))
                    for total, factor in zip(sums, across, strict=True):
                        code.store(_multiply_add(code, code.load(total), value, factor), total)
                body = code.block
            _keep_rolled(code.module, body.terminator)
            places = [
                pair
                for sums, row in zip(totals, chosen, strict=True)
                for pair in zip(sums, line(out, row, c_down), strict=True)
            ]
            with code.if_then(args[3]):
                for total, pointer in places:
                    code.store(code.fadd(code.load(total), load(code, pointer)), total)
            for total, pointer in places:
                store(code, code.load(total), pointer)

        with cgutils.for_range_slice(code, index(0), rows, index(_ROWS)) as (top, _):
            # Rows past the end repeat the last one, and store what it stores.
            last, chosen = code.sub(rows, index(1)), [code.add(top, index(i)) for i in range(_ROWS)]
            chosen = [code.select(code.icmp_signed("<", row, last), row, last) for row in chosen]
            start = index(0)
            for registers, lanes in shapes:
                stop = code.and_(columns, index(-registers * lanes))
                with cgutils.for_range_slice(code, start, stop, index(registers * lanes)) as (left, _):
                    fetch_ahead()
                    panel(chosen, left, registers, lanes)
                start = stop

    return types.none(a, b, c, types.boolean, ahead), emit


@inlined_kernel
def _following(batch: np.ndarray, i: int, wanted: bool) -> tuple[np.int64, int]:
    return np.int64(batch.ctypes.data) + (i + 1) * batch.strides[0], batch.strides[0] * wanted


@inlined_kernel
def _in_blocks(a: np.ndarray, b: np.ndarray, c: np.ndarray, add: bool, batches: tuple, i: int) -> None:
    """`c = a @ b`, or `+=`, while the matrices after the `i`th of three `batches` come into the cache."""
    x, y, z = batches
    fits = i + 1 < len(x) and x.strides[0] + y.strides[0] + z.strides[0] <= _MOST_AHEAD
    for left in range(0, c.shape[1], _BLOCK):
        for k in range(0, len(b), _BLOCK):
            across, deep = slice(left, left + _BLOCK), slice(k, k + _BLOCK)
            ahead = _following(x, i, fits), _following(y, i, fits), _following(z, i, fits)
            _multiply(a[:, deep], b[deep, across], c[:, across], add or k > 0, ahead)
            fits = False


@strided_kernel
def product(a: np.ndarray, b: np.ndarray, c: np.ndarray, add: bool) -> None:
    """`c[i] = a[i] @ b[i]`, or `+=`. The rows of `b` and `c` are contiguous, and a multiple of `LANES` long."""
    for i in range(len(a)):
        _in_blocks(a[i], b[i], c[i], add, (a, b, c), i)


@strided_kernel
def transposed_product(a: np.ndarray, b: np.ndarray, c: np.ndarray, add: bool) -> None:
    """`c[i] = a[i].T @ b[i]`, or `+=`, for bfloat16 operands that are yet to be paired."""
    depth = (a.shape[1] + 1) // 2
    left, right = np.empty((depth, a.shape[2]), np.uint32), np.empty((depth, b.shape[2]), np.uint32)
    for i in range(len(a)):
        _pair_rows(a[i], left)
        _pair_rows(b[i], right)
        _in_blocks(left.T, right, c[i], add, (a, b, c), i)


@intrinsic
def _pair_rows(_: Any, rows: Any, pairs: Any) -> Any:
    """Interleave the bfloat16 `rows` two by two. A last, odd one is paired with zeros."""

    def emit(context: Any, code: Any, signature: Any, args: Any) -> None:
        source, target = (context.make_array(signature.args[i])(context, code, args[i]) for i in range(2))
        count, columns = cgutils.unpack_tuple(code, source.shape)
        index, wide = count.type, ir.VectorType(ir.IntType(32), LANES)

        def line(array: Any, row: Any, left: Any) -> Any:
            return lanes_at(code, advanced(code, array.data, row, code.extract_value(array.strides, 0)), left, LANES)

        with cgutils.for_range_slice(code, index(0), count, index(2)) as (top, place):
            whole = code.icmp_signed("<", code.add(top, index(1)), count)
            below, keep = code.add(top, code.zext(whole, index)), code.select(whole, wide(-1), wide(0))
            with cgutils.for_range_slice(code, index(0), columns, index(LANES)) as (left, _):
                low, high = (code.zext(code.load(line(source, row, left), align=1), wide) for row in (top, below))
                code.store(code.or_(low, code.and_(code.shl(high, wide(16)), keep)), line(target, place, left), align=1)

    return types.none(rows, pairs), emit
