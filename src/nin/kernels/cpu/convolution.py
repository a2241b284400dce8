"""Convolutions of a few images at a time (stride 1, same padding), as matrix products.

A 1x1 window is one product over the pixels. A 3x3 or 5x5 window is 36 or 64 products over Winograd tiles.
Images in bfloat16 are multiplied in it, except under a 5x5 window, whose tiles would magnify its rounding too much.
"""

import numpy as np
import torch
from torch import Tensor

from nin.kernels.cpu.arrays import array
from nin.kernels.cpu.product import product, transposed_product
from nin.kernels.cpu.tiles import STEP, transform

_CHUNK_TILES = 96
_STAGGER = 96  # values between planes, so that they fall in different cache sets: transforms run 2.5 times as fast


def _tile(window: int) -> int:
    return STEP + window - 1 if window > 1 else 1


def _operands(window: int, images: torch.dtype) -> torch.dtype:
    return torch.float32 if window == 5 else images


def filters(weight: Tensor, images: torch.dtype, transposed: bool = False) -> np.ndarray:
    """An (inputs, outputs) matrix for each product, or its transpose. In bfloat16, rows are paired."""
    window, dtype = weight.shape[2], _operands(weight.shape[2], images)
    together = 4 // dtype.itemsize
    by_place = weight.detach().permute(2, 3, *((0, 1) if transposed else (1, 0)))
    by_place = by_place.unflatten(2, (-1, together)).transpose(3, 4).contiguous()
    if window == 1:
        cells = array(by_place.to(dtype).view(1, 1, -1))
    else:
        tile, count = _tile(window), by_place[0, 0].numel()
        cells = _planes(tile, 1, count, dtype)
        transform(tile, window, False, count)(by_place.view(1, window, window, count).numpy(), cells)
    return cells.view(np.uint32 if together == 2 else np.float32).reshape(-1, *by_place.shape[2:4])


def _planes(tile: int, rows: int, columns: int, dtype: torch.dtype) -> np.ndarray:
    """A matrix for each cell of a tile."""
    padded = torch.empty(tile**2, rows * columns + _STAGGER, dtype=dtype)
    return array(padded[:, :-_STAGGER].unflatten(1, (rows, columns)))


def _tiles_per_image(height: int, width: int) -> int:
    return -(-height // STEP) * -(-width // STEP)


def least_images(window: int, height: int, width: int) -> int:
    """Enough for the products to be worth reading the filters for."""
    return -(-_CHUNK_TILES // _tiles_per_image(height, width)) if window > 1 else 1


class Convolver:
    """One thread's buffers for chunks of up to `images` images, and its sum of the weight's gradient."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, images: int, height: int, width: int) -> None:
        self.outputs, self.inputs, self.window, _ = weight.shape
        self.tile, self.operands = _tile(self.window), _operands(self.window, dtype)
        self.images, self.per_image = images, _tiles_per_image(height, width)
        self.grad_filters: np.ndarray | None = None
        self._scratch: dict[tuple[bool, torch.dtype], np.ndarray] = {}

    def forward(self, x: np.ndarray, by: np.ndarray, y: np.ndarray) -> None:
        self._multiply(self._rows(x, True), by, y, False)

    def backward(self, x: np.ndarray | None, dy: np.ndarray, by: np.ndarray | None, dx: np.ndarray) -> None:
        """With `x`, add to the weight's gradient. With the transposed filters `by`, write the input's."""
        upstream = self._rows(dy, False)
        if x is not None:  # transforming x again is cheaper than having stored tiles 2.25 or 9 times its size
            if first := self.grad_filters is None:
                self.grad_filters = _planes(self.tile, self.inputs, self.outputs, torch.float32)
            if self.operands == torch.bfloat16:
                transposed_product(self._rows(x, True), upstream, self.grad_filters, not first)
            else:
                product(self._rows(x, True).swapaxes(1, 2), upstream, self.grad_filters, not first)
        if by is not None:
            self._multiply(upstream, by, dx, True)

    def grad_weight(self) -> Tensor:
        assert self.grad_filters is not None
        by_place = cells = self.grad_filters.reshape(len(self.grad_filters), 1, -1)
        if self.window > 1:
            by_place = torch.empty(1, self.window, self.window, cells.shape[2], dtype=torch.float32).numpy()
            transform(self.tile, self.window, True, cells.shape[2])(by_place, cells)
        return torch.from_numpy(by_place).view(self.window, self.window, self.inputs, self.outputs).permute(3, 2, 0, 1)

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
        if (key := (is_input, dtype)) not in self._scratch:
            self._scratch[key] = _planes(self.tile, self.images * self.per_image, images.shape[3], dtype)
        return self._scratch[key][:, : len(images) * self.per_image]
