"""3x3 and 5x5 convolutions (stride 1, same padding, float32) as 36 matrix products over Winograd tiles."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nin.kernels.cpu.arrays import empty, nhwc, plain_gradients
from nin.kernels.cpu.threads import spread
from nin.kernels.cpu.tiles import TILE, evaluation, transform

CELLS = TILE * TILE
_UNPOOL = torch.ops.aten.max_pool2d_with_indices_backward
_CHUNK_TILES = 96
_STAGGER = 48  # floats between planes, so that they fall in different cache sets: transforms run 2.5 times as fast


@cache
def _window_to_tile(window: int) -> np.ndarray:
    return np.kron(evaluation(window), evaluation(window)).astype(np.float32)


def _chunks(share: slice, x: np.ndarray, step: int, *widths: int) -> Iterator[tuple[slice, list[Tensor]]]:
    """Runs of images few enough that their tiles stay in cache, each with a tile buffer of every width."""
    per_image = -(-x.shape[1] // step) * -(-x.shape[2] // step)
    images = -(-_CHUNK_TILES // per_image)
    buffers = [torch.empty(CELLS, images * per_image * width + _STAGGER, dtype=torch.float32) for width in widths]
    for start in range(share.start, share.stop, images):
        stop = min(start + images, share.stop)
        tiles = (stop - start) * per_image
        views = [b[:, : tiles * w].view(CELLS, tiles, w) for b, w in zip(buffers, widths, strict=True)]
        yield slice(start, stop), views


def _grid(tiles: Tensor) -> np.ndarray:
    return tiles.unflatten(0, (TILE, TILE)).numpy()


def _pooling(pool: nn.MaxPool2d) -> tuple[Any, ...]:
    return pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode


def _plain(pool: nn.MaxPool2d | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = F.conv2d(x, weight, bias, padding="same")
    return y if pool is None else pool(y)


class Convolution(torch.autograd.Function):
    """With `pool`, each chunk is pooled while it is in the cache, and the unpooled maps never reach memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pool: nn.MaxPool2d | None) -> Tensor:
        outputs, inputs, window, _ = weight.shape
        step = TILE + 1 - window
        filters = torch.from_numpy(_window_to_tile(window)) @ weight.permute(2, 3, 1, 0).reshape(window**2, -1)
        filters = filters.view(CELLS, inputs, outputs)
        y = empty(x, len(x), outputs, *(x if pool is None else pool(x[:0])).shape[2:])
        source = nhwc(x)
        winners = torch.empty_like(y, dtype=torch.int32) if pool is not None else None

        def task(share: slice) -> None:
            for rows, (x_tiles, y_tiles) in _chunks(share, source, step, inputs, outputs):
                maps = y[rows] if pool is None else empty(x, rows.stop - rows.start, outputs, *x.shape[2:])
                transform(source[rows], _grid(x_tiles), TILE, step, False)
                torch.bmm(x_tiles, filters, out=y_tiles)
                transform(nhwc(maps), _grid(y_tiles), step, step, True)
                if pool is not None and winners is not None:
                    y[rows], winners[rows] = F.max_pool2d_with_indices(maps, *_pooling(pool))
                if bias is not None:
                    y[rows].add_(bias[:, None, None])

        spread(task, len(x))
        ctx.save_for_backward(x, weight, bias, filters, winners)
        ctx.pool = pool
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, filters, winners = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *plain_gradients(partial(_plain, ctx.pool), (x, weight, bias), grad), None
        outputs, inputs, window, _ = weight.shape
        step = TILE + 1 - window
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_x = empty(x)
        source, target = nhwc(x), nhwc(grad_x)
        transposed = filters.mT.contiguous() if needs_x else filters

        def task(share: slice) -> Tensor:
            grad_filters = torch.zeros_like(filters)
            for rows, (x_tiles, y_tiles) in _chunks(share, source, step, inputs, outputs):
                upstream = grad[rows]
                if ctx.pool is not None:
                    maps = empty(x, len(upstream), outputs, *x.shape[2:])
                    upstream = _UNPOOL(upstream, maps, *_pooling(ctx.pool), winners[rows].long())
                transform(nhwc(upstream), _grid(y_tiles), step, step, False)
                if needs_weight:  # transforming x again is cheaper than having stored tiles 2.25 or 9 times its size
                    transform(source[rows], _grid(x_tiles), TILE, step, False)
                    grad_filters.baddbmm_(x_tiles.mT, y_tiles)
                if needs_x:
                    torch.bmm(y_tiles, transposed, out=x_tiles)
                    transform(target[rows], _grid(x_tiles), TILE, step, True)
            return torch.from_numpy(_window_to_tile(window)).T @ grad_filters.flatten(1)

        grad_weight = torch.stack(spread(task, len(x))).sum(0).view(window, window, inputs, outputs)
        return (
            grad_x if needs_x else None,
            grad_weight.permute(3, 2, 0, 1) if needs_weight else None,
            grad.sum((0, 2, 3)) if needs_bias else None,
            None,
        )
