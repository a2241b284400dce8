"""Batch norm and ReLU in two passes over memory each way, keeping only their input for the backward pass."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nin.kernels.cpu.arrays import empty, kernel, narrow, nhwc, plain_gradients, widen
from nin.kernels.cpu.threads import spread

_RUN = 256  # rows summed in float32 before they join a float64 total
_ZERO = np.float32(0)


@kernel
def _moments(z: np.ndarray, pivot: np.ndarray) -> np.ndarray:
    """Sums of `z - pivot` and of its square. A pivot near the mean keeps the variance from cancelling."""
    rows, channels = z.shape
    totals = np.zeros((2, channels))
    first, second = np.zeros(channels, np.float32), np.zeros(channels, np.float32)
    for i in range(rows):
        for c in range(channels):
            d = widen(z[i, c]) - pivot[c]
            first[c] += d
            second[c] += d * d
        if i % _RUN == 0 or i == rows - 1:
            _flush(totals, first, second)
    return totals


@kernel
def _flush(totals: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    for c in range(len(first)):
        totals[0, c] += first[c]
        totals[1, c] += second[c]
        first[c] = second[c] = 0


@kernel
def _apply(z: np.ndarray, scale: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    for i in range(z.shape[0]):
        for c in range(z.shape[1]):
            value = widen(z[i, c]) * scale[c] + shift[c]
            out[i, c] = narrow(_ZERO if value < 0 else value, out)


@kernel
def _gradient_sums(grad: np.ndarray, z: np.ndarray, scale: np.ndarray, shift: np.ndarray, mean: np.ndarray) -> Any:
    rows, channels = z.shape
    totals = np.zeros((2, channels))
    first, second = np.zeros(channels, np.float32), np.zeros(channels, np.float32)
    for i in range(rows):
        for c in range(channels):
            value, g = widen(z[i, c]), widen(grad[i, c])
            g = g if value * scale[c] + shift[c] > 0 else _ZERO
            first[c] += g
            second[c] += g * (value - mean[c])
        if i % _RUN == 0 or i == rows - 1:
            _flush(totals, first, second)
    return totals


@kernel
def _gradient(grad: np.ndarray, z: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    scale, shift, slope, offset = terms[0], terms[1], terms[2], terms[3]
    for i in range(z.shape[0]):
        for c in range(z.shape[1]):
            value, g = widen(z[i, c]), widen(grad[i, c])
            g = g if value * scale[c] + shift[c] > 0 else _ZERO
            out[i, c] = narrow(g * scale[c] + value * slope[c] + offset[c], out)


def _rows(x: Tensor) -> np.ndarray:
    return nhwc(x).reshape(-1, x.shape[1])


def _batch_statistics(z: Tensor) -> tuple[Tensor, Tensor]:
    source = _rows(z)
    pivot = z[0].detach().mean((1, 2), dtype=torch.float32).numpy()
    first, second = np.sum(spread(lambda s: _moments(source[s], pivot), len(source)), 0) / len(source)
    return torch.from_numpy(pivot + first).float(), torch.from_numpy(second - first**2).float().clamp_(min=0)


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, batch: bool
    ) -> Tensor:
        inverse = (variance + eps).rsqrt()
        scale = (weight * inverse).numpy()
        shift = (bias - mean * weight * inverse).numpy()
        y = empty(z)
        source, target = _rows(z), _rows(y)
        spread(lambda s: _apply(source[s], scale, shift, target[s]), len(source))
        ctx.save_for_backward(z, weight, bias)
        ctx.terms = scale, shift, mean.numpy(), inverse.numpy()
        ctx.plain = lambda z, w, b: F.batch_norm(z, mean.clone(), variance.clone(), w, b, batch, eps=eps).relu()
        ctx.batch = batch
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return *plain_gradients(ctx.plain, ctx.saved_tensors, grad), None, None, None, None
        z = ctx.saved_tensors[0]
        scale, shift, mean, inverse = ctx.terms
        grad_z = empty(z)
        source, upstream, target = _rows(z), _rows(grad), _rows(grad_z)
        count = len(source)
        total, moment = np.sum(spread(lambda s: _gradient_sums(upstream[s], source[s], scale, shift, mean), count), 0)
        through_statistics = -scale * ctx.batch / count
        slope = through_statistics * moment * inverse**2
        terms = np.array([scale, shift, slope, through_statistics * total - slope * mean], np.float32)
        spread(lambda s: _gradient(upstream[s], source[s], terms, target[s]), count)
        return grad_z, torch.from_numpy(moment * inverse).float(), torch.from_numpy(total).float(), *[None] * 4


def norm_relu(z: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """`relu(norm(z))`, updating the running statistics as the module would."""
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None and norm.momentum is not None
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        mean, variance = _batch_statistics(z)
        count = z.numel() // z.shape[1]
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1
    return _NormRelu.apply(z, norm.weight, norm.bias, mean, variance, norm.eps, norm.training)
