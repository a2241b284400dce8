"""Convolutions of a few images at a time (stride 1, same padding), as matrix products.

A 1x1 window is one product over the pixels. A 3x3 or 5x5 window is 36 or 64 products over Winograd tiles.
Images in bfloat16 are multiplied in it, except under a 5x5 window, whose tiles would magnify its rounding too much.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from nin.kernels.cpu.arrays import array
from nin.kernels.cpu.product import pair, product, transposed_product
from nin.kernels.cpu.tiles import STEP, evaluation, transform

_CHUNK_TILES = 96
_STAGGER = 96  # values between planes, so that they fall in different cache sets: transforms run 2.5 times as fast


@cache
def _window_to_cells(window: int) -> Tensor:
    line = evaluation(STEP + window - 1, window) if window > 1 else np.ones((1, 1))
    with torch.inference_mode(False):
        return torch.from_numpy(np.kron(line, line).astype(np.float32))


def _operands(window: int, images: torch.dtype) -> torch.dtype:
    return torch.float32 if window == 5 else images


def filters(weight: Tensor, images: torch.dtype, transposed: bool = False) -> np.ndarray:
    """An (inputs, outputs) matrix for each product, or its transpose."""
    by_place = weight.detach().permute(2, 3, *((0, 1) if transposed else (1, 0)))
    window, _, rows, columns = by_place.shape
    with torch.autocast("cpu", enabled=False):
        cells = _window_to_cells(window) @ by_place.reshape(window**2, -1)
    matrices = array(cells.to(_operands(window, images)).view(-1, rows, columns))
    if matrices.dtype == np.float32:
        return matrices
    pairs = torch.empty(len(matrices), rows // 2, columns, dtype=torch.uint32).numpy()
    pair(matrices, pairs)
    return pairs


def _tiles_per_image(height: int, width: int) -> int:
    return -(-height // STEP) * -(-width // STEP)


def least_images(window: int, height: int, width: int) -> int:
    """Enough for the products to be worth reading the filters for."""
    return -(-_CHUNK_TILES // _tiles_per_image(height, width)) if window > 1 else 1


class Convolver:
    """One thread's buffers for chunks of up to `images` images, and its sum of the weight's gradient."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, images: int, height: int, width: int) -> None:
        self.outputs, self.inputs, self.window, _ = weight.shape
        self.tile, self.operands = STEP + self.window - 1, _operands(self.window, dtype)
        self.images, self.per_image = images, _tiles_per_image(height, width)
        self.grad_filters: np.ndarray | None = None
        self._planes: dict[tuple[bool, torch.dtype], np.ndarray] = {}

    def forward(self, x: np.ndarray, by: np.ndarray, y: np.ndarray) -> None:
        self._multiply(self._rows(x, True), by, y, False)

    def backward(self, x: np.ndarray | None, dy: np.ndarray, by: np.ndarray | None, dx: np.ndarray) -> None:
        """With `x`, add to the weight's gradient. With the transposed filters `by`, write the input's."""
        upstream = self._rows(dy, False)
        if x is not None:  # transforming x again is cheaper than having stored tiles 2.25 or 9 times its size
            if first := self.grad_filters is None:
                self.grad_filters = torch.empty(len(upstream), self.inputs, self.outputs, dtype=torch.float32).numpy()
            if self.operands == torch.bfloat16:
                transposed_product(self._rows(x, True), upstream, self.grad_filters, not first)
            else:
                product(self._rows(x, True).swapaxes(1, 2), upstream, self.grad_filters, not first)
        if by is not None:
            self._multiply(upstream, by, dx, True)

    def grad_weight(self) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            by_place = _window_to_cells(self.window).T @ torch.from_numpy(self.grad_filters).flatten(1)
        return by_place.view(self.window, self.window, self.inputs, self.outputs).permute(3, 2, 0, 1)

    def _rows(self, images: np.ndarray, is_input: bool) -> np.ndarray:
        """The images' side of each product: their pixels themselves, or their tiles."""
        if self.window == 1:
            return images.reshape(1, -1, images.shape[3])
        tiles = self._tiles(images, is_input, self.operands)
        self._transform(images, tiles, is_input, False)
        return tiles

    def _multiply(self, rows: np.ndarray, by: np.ndarray, images: np.ndarray, is_input: bool) -> None:
        results = self._rows(images, is_input) if self.window == 1 else self._tiles(images, is_input, torch.float32)
        product(rows.view(by.dtype), by, results, False)
        if self.window > 1:
            if is_input:  # overlapping patches are added up
                images.fill(0)
            self._transform(images, results, is_input, True)

    def _transform(self, images: np.ndarray, tiles: np.ndarray, is_input: bool, back: bool) -> None:
        transform(self.tile, self.tile if is_input else STEP, back, images.shape[3])(images, tiles)

    def _tiles(self, images: np.ndarray, is_input: bool, dtype: torch.dtype) -> np.ndarray:
        if (is_input, dtype) not in self._planes:
            tiles, channels = self.images * self.per_image, images.shape[3]
            padded = torch.empty(self.tile**2, tiles * channels + _STAGGER, dtype=dtype)
            self._planes[is_input, dtype] = array(padded[:, :-_STAGGER].unflatten(1, (tiles, channels)))
        return self._planes[is_input, dtype][:, : len(images) * self.per_image]
