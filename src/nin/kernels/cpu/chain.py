"""Run stages of modules on the CPU."""

from collections import deque
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nin.kernels.cpu.arrays import LANES
from nin.kernels.cpu.pooling import is_usual_pool
from nin.kernels.cpu.stage import Stage
from nin.kernels.stages import is_dense, take_stage

# Winograd transforms the filters at every call, which pays only over this many pixels for each input channel.
_PIXELS_PER_WIDTH = 2


def run_stages(modules: deque[nn.Module], x: Tensor) -> Tensor | None:
    """Take as many modules from the front as stages can run, and return their output, or None if there are none."""
    waiting, affine = len(modules), None
    while True:
        stage = take_stage(modules, x.shape[1], partial(_suits, x=x))
        conv, pool, norm = stage.conv, stage.pool, stage.norm
        bias = conv.bias if conv else None
        measured, moments = bool(norm and norm.training), None
        if conv or pool or measured or affine is not None:
            x, moments = Stage.apply(_cast(x) if conv else x, affine, conv.weight if conv else None, pool, measured)
        if not stage.relu:
            return _biased(x, bias) if len(modules) < waiting else None
        bias = torch.zeros(stage.width, dtype=torch.float32) if bias is None else bias
        if norm:
            affine = _normalizing(norm, bias, moments if measured else None, x.numel() // stage.width)
        else:
            affine = torch.stack([torch.ones_like(bias), bias])


def _suits(module: nn.Module, x: Tensor) -> bool:
    if isinstance(module, nn.Conv2d):
        return is_usual_convolution(module, x)
    if isinstance(module, nn.MaxPool2d):
        return is_usual_pool(module)
    if isinstance(module, nn.BatchNorm2d):
        return module.weight.dtype == torch.float32
    return isinstance(module, nn.ReLU)


def convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return _biased(Stage.apply(_cast(x), None, conv.weight, None, False)[0], conv.bias)


def _cast(x: Tensor) -> Tensor:
    return x.bfloat16() if torch.is_autocast_enabled("cpu") else x


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias[:, None, None].to(x.dtype)


def _normalizing(norm: Any, bias: Tensor, moments: Tensor | None, count: int) -> Tensor:
    """The scale and shift that add `bias` and normalise. With `moments`, the running statistics are updated too."""
    if moments is None:
        mean, variance = norm.running_mean - bias, norm.running_var
    elif count == 1:
        raise ValueError("Batch norm needs more than one value per channel when training.")
    else:
        mean, square = moments
        variance = (square - mean * mean).clamp(min=0)
        with torch.no_grad():
            norm.running_mean.lerp_((mean + bias).float(), norm.momentum)
            norm.running_var.lerp_(variance.float() * (count / (count - 1)), norm.momentum)
            norm.num_batches_tracked += 1
        if bias.requires_grad:  # it cancels, but an optimiser expects a gradient
            mean = mean + 0 * bias
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return torch.stack([scale, norm.bias - mean * scale]).float()


def is_plain_convolution(conv: nn.Conv2d, x: Tensor) -> bool:
    """What every convolution kernel needs, whatever its window."""
    return (
        is_dense(conv)
        and conv.stride == (1, 1)
        and x.shape[1] == conv.in_channels
        and conv.weight.dtype == torch.float32
    )


def is_usual_convolution(conv: nn.Conv2d, x: Tensor) -> bool:
    window = conv.kernel_size[0]
    return (
        conv.kernel_size in ((1, 1), (3, 3), (5, 5))
        and conv.padding in ("same", (window // 2, window // 2))
        and is_plain_convolution(conv, x)
        and conv.in_channels % LANES == conv.out_channels % LANES == 0
        and (window == 1 or x.numel() >= _PIXELS_PER_WIDTH * conv.in_channels**2)
        and (_suits_autocast() if torch.is_autocast_enabled("cpu") else x.dtype == torch.float32)
    )


def _suits_autocast() -> bool:
    """With AMX's matrix unit, which the kernels do not use, oneDNN multiplies bfloat16 faster."""
    return torch.get_autocast_dtype("cpu") == torch.bfloat16 and not torch.cpu._is_amx_tile_supported()
