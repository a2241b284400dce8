"""Convolutions of a few images at a time (stride 1, same padding, float32), as matrix products.

A 1x1 window is one product over the pixels. A 3x3 or 5x5 window is 36 or 64 products over Winograd tiles.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from nin.kernels.cpu.product import product
from nin.kernels.cpu.tiles import STEP, evaluation, transform

_CHUNK_TILES = 96
_STAGGER = 48  # floats between planes, so that they fall in different cache sets: transforms run 2.5 times as fast


@cache
def _window_to_cells(window: int) -> Tensor:
    line = evaluation(STEP + window - 1, window) if window > 1 else np.ones((1, 1))
    with torch.inference_mode(False):
        return torch.from_numpy(np.kron(line, line).astype(np.float32))


def filters(weight: Tensor, transposed: bool = False) -> np.ndarray:
    """An (inputs, outputs) matrix for each product, or its transpose."""
    by_place = weight.detach().permute(2, 3, *((0, 1) if transposed else (1, 0)))
    return (
        (_window_to_cells(len(by_place)) @ by_place.reshape(len(by_place) ** 2, -1))
        .unflatten(1, by_place.shape[2:])
        .numpy()
    )


def _tiles_per_image(height: int, width: int) -> int:
    return -(-height // STEP) * -(-width // STEP)


def least_images(window: int, height: int, width: int) -> int:
    """Enough for the products to be worth reading the filters for."""
    return -(-_CHUNK_TILES // _tiles_per_image(height, width)) if window > 1 else 1


class Convolver:
    """One thread's buffers for chunks of up to `images` images, and its sum of the weight's gradient."""

    def __init__(self, weight: Tensor, images: int, height: int, width: int) -> None:
        self.outputs, self.inputs, self.window, _ = weight.shape
        self.tile = STEP + self.window - 1
        self.grad_filters: np.ndarray | None = None
        if self.window > 1:
            self.per_image = _tiles_per_image(height, width)
            shape = self.tile**2, images * self.per_image
            self.x_tiles, self.y_tiles = _planes(*shape, self.inputs), _planes(*shape, self.outputs)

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
            transform(self.tile, self.tile if is_input else STEP, False)(images, tiles)
        return tiles

    def _store(self, images: np.ndarray, is_input: bool) -> None:
        if self.window > 1:
            transform(self.tile, self.tile if is_input else STEP, True)(images, self._rows(images, is_input))


def _planes(cells: int, tiles: int, channels: int) -> np.ndarray:
    padded = torch.empty(cells, tiles * channels + _STAGGER, dtype=torch.float32)
    return padded[:, :-_STAGGER].unflatten(1, (tiles, channels)).numpy()
