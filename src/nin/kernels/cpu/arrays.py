"""Tensors as Numba sees them: NHWC arrays of float32, or of uint16 that hold bfloat16 bits."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

# Sums may be reordered, so that they vectorise; NaN and infinity keep their meaning, so that a diverged run shows.
kernel = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})


def nhwc(x: Tensor) -> np.ndarray:
    """The memory of an NCHW tensor, copied only if it is not channels last."""
    x = x.detach().permute(0, 2, 3, 1).contiguous()
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape or like.shape, dtype=like.dtype, memory_format=torch.channels_last)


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


def plain_gradients(
    plain: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """Gradients through stock operations, for a backward pass that will itself be differentiated."""
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    found = iter(torch.autograd.grad(plain(*inputs), wanted, grad, create_graph=True))
    return tuple(next(found) if x is not None and x.requires_grad else None for x in inputs)
