"""Tensors as Numba sees them: NHWC arrays of float32, or of uint16 that hold bfloat16 bits."""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

# Sums may be reordered, so that they vectorise; NaN and infinity keep their meaning, so that a diverged run shows.
kernel: Any = partial(numba.njit, nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})

LANES = 8  # convolutions work on this many channels at a time


def nhwc(x: Tensor) -> np.ndarray:
    """The memory of an NCHW tensor, copied only if it is not channels last."""
    x = x.detach().permute(0, 2, 3, 1).contiguous()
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


@intrinsic
def widen(_: Any, stored: Any) -> Any:
    """A stored value as float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if stored == types.float32:
            return args[0]
        bits = builder.zext(args[0], ir.IntType(32))
        return builder.bitcast(builder.shl(bits, bits.type(16)), ir.FloatType())

    return types.float32(stored), emit


@intrinsic
def narrow(_: Any, value: Any, array: Any) -> Any:
    """A float32 as `array` stores it, rounded to nearest even."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == types.float32:
            return args[0]
        int32 = ir.IntType(32)
        bits = builder.bitcast(args[0], int32)
        odd = builder.and_(builder.lshr(bits, int32(16)), int32(1))
        rounded = builder.add(bits, builder.add(odd, int32(0x7FFF)))
        return builder.trunc(builder.lshr(rounded, int32(16)), ir.IntType(16))

    return array.dtype(types.float32, array), emit
