"""Dropout from a counter-based hash: one pass, no stored mask, and the same mask however a batch is shared out."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nin.kernels.cpu.arrays import empty, kernel, narrow, nhwc, widen
from nin.kernels.cpu.threads import spread

_U = np.uint32


@kernel
def _drop(x: np.ndarray, seed: int, first: int, threshold: int, scale: float, out: np.ndarray) -> None:
    limit, keep = _U(threshold), np.float32(scale)
    for n in range(x.shape[0]):
        key = np.uint64(seed + first + n) * np.uint64(0x9E3779B97F4A7C15)
        start, salt = _U(key), _U(key >> np.uint64(32))
        for i in range(x.shape[1]):
            h = _U(_U(i) + start)  # MurmurHash3's finaliser, keyed by the image
            h = _U(_U(h ^ _U(h >> _U(16))) * _U(0x85EBCA6B))
            h = _U(_U(_U(h ^ _U(h >> _U(13))) ^ salt) * _U(0xC2B2AE35))
            h = _U(h ^ _U(h >> _U(16)))
            out[n, i] = narrow(widen(x[n, i]) * (keep if h >= limit else np.float32(0)), out)


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: int, first: int) -> Tensor:
        """`first` is the place of `x[0]` in the whole batch."""
        y = empty(x)
        source, target = (nhwc(t).reshape(len(x), -1) for t in (x, y))
        spread(lambda s: _drop(source[s], seed, first + s.start, int(p * 2**32), 1 / (1 - p), target[s]), len(x))
        ctx.mask = p, seed, first
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return Dropout.apply(grad, *ctx.mask), None, None, None
