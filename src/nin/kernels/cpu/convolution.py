"""Convolutions of a few images at a time (stride 1, same padding, float32), as matrix products.

A 1x1 window is one product over the pixels. A 3x3 or 5x5 window is 36 products over Winograd tiles.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from nin.kernels.cpu.product import product
from nin.kernels.cpu.tiles import TILE, evaluation, transform

_CHUNK_TILES = 96
_STAGGER = 48  # floats between planes, so that they fall in different cache sets: transforms run 2.5 times as fast


@cache
def _window_to_cells(window: int) -> Tensor:
    matrix = np.kron(evaluation(window), evaluation(window)) if window > 1 else np.ones((1, 1))
    with torch.inference_mode(False):
        return torch.from_numpy(matrix.astype(np.float32))


def filters(weight: Tensor, transposed: bool = False) -> np.ndarray:
    """An (inputs, outputs) matrix for each product, or its transpose."""
    by_place = weight.detach().permute(2, 3, *((0, 1) if transposed else (1, 0)))
    return (
        (_window_to_cells(len(by_place)) @ by_place.reshape(len(by_place) ** 2, -1))
        .unflatten(1, by_place.shape[2:])
        .numpy()
    )


def _tiles_per_image(window: int, height: int, width: int) -> int:
    step = TILE + 1 - window
    return -(-height // step) * -(-width // step)


def least_images(window: int, height: int, width: int) -> int:
    """Enough for the products to be worth reading the filters for."""
    return -(-_CHUNK_TILES // _tiles_per_image(window, height, width)) if window > 1 else 1


class Convolver:
    """One thread's buffers for chunks of up to `images` images, and its sum of the weight's gradient."""

    def __init__(self, weight: Tensor, images: int, height: int, width: int) -> None:
        self.outputs, self.inputs, self.window, _ = weight.shape
        self.step = TILE + 1 - self.window
        self.grad_filters: np.ndarray | None = None
        if self.window > 1:
            self.per_image = _tiles_per_image(self.window, height, width)
            self.x_tiles, self.y_tiles = (_planes(images * self.per_image, w) for w in (self.inputs, self.outputs))

    def forward(self, x: np.ndarray, by: np.ndarray, y: np.ndarray) -> None:
        product(self._rows(x, True, fill=True), by, self._rows(y, False), False)
        self._store(y, False)

    def backward(self, x: np.ndarray | None, dy: np.ndarray, by: np.ndarray | None, dx: np.ndarray) -> None:
        """With `x`, add to the weight's gradient. With the transposed filters `by`, write the input's."""
        upstream = self._rows(dy, False, fill=True)
        if x is not None:  # transforming x again is cheaper than having stored tiles 2.25 or 9 times its size
            if first := self.grad_filters is None:
                self.grad_filters = torch.empty(len(upstream), self.inputs, self.outputs, dtype=torch.float32).numpy()
            product(self._rows(x, True, fill=True).swapaxes(1, 2), upstream, self.grad_filters, not first)
        if by is not None:
            product(upstream, by, self._rows(dx, True), False)
            self._store(dx, True)

    def grad_weight(self) -> Tensor:
        by_place = _window_to_cells(self.window).T @ torch.from_numpy(self.grad_filters).flatten(1)
        return by_place.view(self.window, self.window, self.inputs, self.outputs).permute(3, 2, 0, 1)

    def _rows(self, images: np.ndarray, is_input: bool, fill: bool = False) -> np.ndarray:
        """The images' side of each product: their pixels themselves, or their tiles."""
        if self.window == 1:
            return images.reshape(1, -1, images.shape[3])
        tiles = (self.x_tiles if is_input else self.y_tiles)[:, : len(images) * self.per_image]
        if fill:
            transform(images, tiles, TILE if is_input else self.step, self.step, False)
        return tiles

    def _store(self, images: np.ndarray, is_input: bool) -> None:
        if self.window > 1:
            transform(images, self._rows(images, is_input), TILE if is_input else self.step, self.step, True)


def _planes(tiles: int, channels: int) -> np.ndarray:
    padded = torch.empty(TILE * TILE, tiles * channels + _STAGGER, dtype=torch.float32)
    return padded[:, :-_STAGGER].unflatten(1, (tiles, channels)).numpy()
