"""Max pooling of NHWC images, which keeps each winner's place in its window as one byte."""

import numpy as np
from torch import nn

from nin.kernels.cpu.arrays import kernel, narrow, widen
from nin.kernels.stages import pool_geometry

_ZERO = np.float32(0)

Windows = tuple[int, ...]  # as `pool_geometry` gives them


def is_usual_pool(module: nn.MaxPool2d) -> bool:
    return max(pool_geometry(module)[:2]) <= 16 and module.dilation == 1 and not module.return_indices


@kernel
def pool(x: np.ndarray, windows: Windows, y: np.ndarray, winners: np.ndarray) -> None:
    (_, height, width, channels), (tall, wide, down, across, above, beside) = x.shape, windows
    best, place = np.empty(channels, np.float32), np.empty(channels, np.int32)
    for n, row, column in np.ndindex(y.shape[:3]):
        top, left = row * down - above, column * across - beside
        for c in range(channels):
            best[c], place[c] = -np.inf, 0
        for i in range(max(top, 0), min(top + tall, height)):
            for j in range(max(left, 0), min(left + wide, width)):
                here = np.int32((i - top) * wide + j - left)
                for c in range(channels):
                    value, held, held_place = widen(x[n, i, j, c]), best[c], place[c]
                    wins = (value > held) | np.isnan(value)
                    best[c] = value if wins else held
                    place[c] = here if wins else held_place
        for c in range(channels):
            y[n, row, column, c] = narrow(best[c], y)
            winners[n, row, column, c] = place[c]


@kernel
def unpool(dy: np.ndarray, windows: Windows, dx: np.ndarray, winners: np.ndarray) -> None:
    (_, height, width, channels), (tall, wide, down, across, above, beside) = dx.shape, windows
    dx.reshape(-1)[:] = 0
    for n, row, column in np.ndindex(dy.shape[:3]):
        top, left = row * down - above, column * across - beside
        for i in range(max(top, 0), min(top + tall, height)):
            for j in range(max(left, 0), min(left + wide, width)):
                here = np.uint8((i - top) * wide + j - left)
                for c in range(channels):
                    g = widen(dy[n, row, column, c])
                    g = g if winners[n, row, column, c] == here else _ZERO
                    dx[n, i, j, c] = narrow(widen(dx[n, i, j, c]) + g, dx)
