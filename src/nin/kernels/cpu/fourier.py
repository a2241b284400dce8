"""Large windows on small maps, such as maxout's 8x8, as one matrix product for each spatial frequency.

The transforms are matrices too, which on small maps beats an FFT and leaves the gradients to autograd.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from nin.kernels.cpu.chain import is_plain_convolution

_LEAST_SAVING = 3  # in multiplications, to make up for the passes through memory
_MOST_VALUES = 1 << 25  # in the transformed filters, or in a transform

Axis = tuple[int, int, int]  # the input's length, the window's, and the padding


def pays(conv: nn.Conv2d, x: Tensor) -> bool:
    if not is_plain_convolution(conv, x) or isinstance(conv.padding, str):
        return False
    if x.dtype != torch.float32 and not torch.is_autocast_enabled("cpu"):
        return False
    down, across = _axes(conv, x)
    if any(not padding < window <= length + padding for length, window, padding in (down, across)):
        return False
    products = 3 * (_period(down) // 2 + 1) * _period(across)
    pairs, taps = conv.in_channels * conv.out_channels, down[1] * across[1]
    outputs = len(x) * conv.out_channels * _outputs(down) * _outputs(across)
    ours = products * (pairs * (len(x) + taps) + x.numel() + outputs)
    return _LEAST_SAVING * ours <= outputs * conv.in_channels * taps and products * max(pairs, products) <= _MOST_VALUES


def convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Always in float32, whose rounding the transforms magnify to about 1e-6."""
    down, across = _axes(conv, x)
    of_images, of_filters, back = (torch.from_numpy(matrix) for matrix in _transforms(down, across))
    with torch.autocast("cpu", enabled=False):
        spectra = _transformed(of_images, x.float()) @ _transformed(of_filters, conv.weight).mT
        y = (back.T @ spectra.flatten(1)).view(_outputs(down), _outputs(across), len(x), -1)
    y = (y if conv.bias is None else y + conv.bias).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)
    return y.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else y


def _transformed(matrix: Tensor, maps: Tensor) -> Tensor:
    return (matrix @ maps.permute(2, 3, 0, 1).reshape(matrix.shape[1], -1)).unflatten(1, maps.shape[:2])


def _axes(conv: nn.Conv2d, x: Tensor) -> tuple[Axis, ...]:
    return tuple(zip(x.shape[2:], conv.kernel_size, map(int, conv.padding), strict=True))


def _period(axis: Axis) -> int:
    """The convolution is circular, so one margin of zeros serves both ends."""
    return axis[0] + axis[2]


def _outputs(axis: Axis) -> int:
    length, window, padding = axis
    return length + 2 * padding - window + 1


@lru_cache(8)
def _transforms(down: Axis, across: Axis) -> list[np.ndarray]:
    """For images, filters and outputs. Three rows stand for each frequency: Gauss's three real products."""
    height, width = _period(down), _period(across)
    kept = np.arange(height // 2 + 1)  # the other half of a real map's spectrum mirrors this one

    def waves(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        turns = np.outer(kept, rows) / height, np.outer(np.arange(width), columns) / width
        return np.kron(*(np.exp(-2j * np.pi * part) for part in turns))

    x = waves(*(np.arange(length) + padding for length, _, padding in (down, across)))
    w = waves(np.arange(down[1]), np.arange(across[1])).conj()
    share = np.where(2 * kept % height, 2, 1).repeat(width) / (height * width)
    y = waves(np.arange(_outputs(down)), np.arange(_outputs(across))) * share[:, None]
    thirds = (
        (x.real + x.imag, x.real, x.imag),
        (w.real, w.imag - w.real, w.real + w.imag),
        (y.real + y.imag, y.imag, -y.real),
    )
    return [np.concatenate(rows, dtype=np.float32) for rows in thirds]
