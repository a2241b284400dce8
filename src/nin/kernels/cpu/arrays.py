"""Tensors as Numba sees them: NHWC arrays of float32, or of uint16 that hold bfloat16 bits."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from torch import Tensor

# Sums may be reordered, so that they vectorise; NaN and infinity keep their meaning, so that a diverged run shows.
_compile: Any = partial(numba.njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})

LANES = 8  # convolutions work on this many channels at a time


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    try:
        return _compile(function, cache=True, **options)
    except RuntimeError:  # the installation and the home folder are both read-only
        return _compile(function, **options)


inlined_kernel: Any = partial(kernel, inline="always")


@cache
def features() -> str:
    """Those of the processor that Numba compiles for, as in "+avx2,-avx512f"."""
    return cpu_target.target_context.codegen().magic_tuple()[2]


def strided_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """A kernel that compiles once for its arrays' types, where Numba would again for each mix of their layouts."""
    dispatcher = kernel(function)

    @cache
    def compiled(*kinds: Any) -> Any:
        return dispatcher.compile(
            tuple(types.Array(numba.from_dtype(k[0]), k[1], "A") if k else types.boolean for k in kinds)
        )

    @wraps(function)
    def call(*args: np.ndarray | bool) -> None:
        compiled(*[None if isinstance(a, bool) else (a.dtype, a.ndim) for a in args])(*args)

    return call


def nhwc(x: Tensor) -> np.ndarray:
    """The memory of an NCHW tensor, copied only if it is not channels last."""
    return array(x.detach().permute(0, 2, 3, 1).contiguous())


def array(x: Tensor) -> np.ndarray:
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape or like.shape, dtype=like.dtype, memory_format=torch.channels_last)


def advanced(code: Any, pointer: Any, count: Any, stride: Any) -> Any:
    """Emit `pointer` moved on by `count` times `stride` bytes."""
    return code.bitcast(code.gep(code.bitcast(pointer, cgutils.voidptr_t), [code.mul(count, stride)]), pointer.type)


def prefetch(code: Any, pointer: Any) -> None:
    """Emit a request for the line at `pointer`, which need not be valid, to come into the second-level cache."""
    flags = [cgutils.int32_t(flag) for flag in (0, 2, 1)]
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *(flag.type for flag in flags)])
    function = cgutils.get_or_insert_function(code.module, kind, "llvm.prefetch.p0")
    code.call(function, [code.bitcast(pointer, cgutils.voidptr_t), *flags])


def _shaped(like: Any, element: Any) -> Any:
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def _is_float(kind: Any) -> bool:
    return getattr(kind, "element", kind) == ir.FloatType()


def widened(code: Any, stored: Any) -> Any:
    """Emit a stored value, or a vector of them, as float32."""
    if _is_float(stored.type):
        return stored
    bits = code.zext(stored, _shaped(stored, ir.IntType(32)))
    return code.bitcast(code.shl(bits, bits.type(16)), _shaped(stored, ir.FloatType()))


def narrowed(code: Any, value: Any, kind: Any) -> Any:
    """Emit a float32, or a vector of them, as `kind` stores it, rounded to nearest even."""
    if _is_float(kind):
        return value
    int32 = _shaped(value, ir.IntType(32))
    bits = code.bitcast(value, int32)
    odd = code.and_(code.lshr(bits, int32(16)), int32(1))
    return code.trunc(code.lshr(code.add(bits, code.add(odd, int32(0x7FFF))), int32(16)), kind)


def lanes_at(code: Any, pointer: Any, offset: Any, count: int) -> Any:
    """Emit a pointer to the vector of `count` values that starts `offset` values on."""
    return code.bitcast(code.gep(pointer, [offset]), ir.VectorType(pointer.type.pointee, count).as_pointer())


def load(code: Any, pointer: Any) -> Any:
    return widened(code, code.load(pointer, align=1))


def store(code: Any, value: Any, pointer: Any) -> None:
    code.store(narrowed(code, value, pointer.type.pointee), pointer, align=1)


@intrinsic
def widen(_: Any, stored: Any) -> Any:
    return types.float32(stored), lambda context, code, signature, args: widened(code, args[0])


@intrinsic
def narrow(_: Any, value: Any, into: Any) -> Any:
    def emit(context: Any, code: Any, signature: Any, args: Any) -> Any:
        return narrowed(code, args[0], context.get_value_type(into.dtype))

    return into.dtype(types.float32, into), emit
