"""One trip through memory: activate, convolve, pool and measure, each if asked, a few images at a time in the cache.

Batch norm needs the whole batch between its two halves, so a stage ends with its sums, and the next one begins with
its scale, shift and ReLU. Only the maps between stages are stored. The backward pass activates them again.
"""

from collections.abc import Iterator
from itertools import compress
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nin.kernels.cpu import channels, convolution, pooling
from nin.kernels.cpu.arrays import empty, nhwc
from nin.kernels.cpu.threads import spread
from nin.kernels.stages import pool_geometry

_CHUNK_BYTES = 1 << 19  # with fewer, threads queue for the interpreter between kernels


def _plain(x: Tensor, affine: Tensor | None, weight: Tensor | None, pool: nn.MaxPool2d | None) -> tuple[Tensor, Tensor]:
    """What a stage computes."""
    if affine is not None:
        scale, shift = affine[:, :, None, None]
        x = (x * scale + shift).relu().to(x.dtype)
    x = x if weight is None else F.conv2d(x, weight.to(x.dtype), padding="same")
    x = x if pool is None else pool(x)
    return x, torch.stack([(x.double() ** power).mean((0, 2, 3)) for power in (1, 2)])


class _Chunks:
    """One thread's runs of images, and scratch space for them."""

    def __init__(self, share: slice, x: Tensor, weight: Tensor | None) -> None:
        self.share, self.dtype = share, x.dtype
        _, inputs, height, width = x.shape
        outputs, least = (
            (inputs, 1) if weight is None else (len(weight), convolution.least_images(weight.shape[2], height, width))
        )
        least = max(least, _CHUNK_BYTES // (height * width * (inputs + outputs) * x.itemsize))
        count = share.stop - share.start
        self.images = -(-count // max(1, count // least))
        self.convolver = None if weight is None else convolution.Convolver(weight, x.dtype, self.images, height, width)
        self.unpooled = (height, width, outputs)
        self._buffers: dict[str, np.ndarray] = {}

    def __iter__(self) -> Iterator[slice]:
        for start in range(self.share.start, self.share.stop, self.images):
            self.count = min(self.images, self.share.stop - start)
            yield slice(start, start + self.count)

    def scratch(self, name: str, height: int, width: int, depth: int) -> np.ndarray:
        if name not in self._buffers:
            self._buffers[name] = nhwc(
                torch.empty(self.images, height, width, depth, dtype=self.dtype).permute(0, 3, 1, 2)
            )
        return self._buffers[name][: self.count]


def _flat(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, images.shape[3])


class Stage(torch.autograd.Function):
    """Returns the maps and, if `measured`, the means of each channel and of its square, in float64."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, affine: Tensor | None, weight: Tensor | None, pool: nn.MaxPool2d | None, measured: bool
    ) -> tuple[Tensor, Tensor]:
        changes = weight is not None or pool is not None
        size = (x if pool is None else pool(x[:0])).shape[2:]
        y = (
            empty(x, len(x), x.shape[1] if weight is None else len(weight), *size)
            if changes or affine is not None
            else x
        )
        source, target = nhwc(x), nhwc(y)
        terms = None if affine is None else affine.detach().numpy()
        filters = None if weight is None else convolution.filters(weight, x.dtype)
        winners = torch.empty(target.shape if pool else 0, dtype=torch.uint8)
        places, windows = winners.numpy(), pool_geometry(pool) if pool else ()

        def task(share: slice) -> np.ndarray:
            chunks, totals = _Chunks(share, x, weight), np.zeros((2, y.shape[1]))
            for rows in chunks:
                maps = source[rows]
                if terms is not None:
                    maps = chunks.scratch("active", *maps.shape[1:]) if changes else target[rows]
                    channels.activate(_flat(source[rows]), terms, _flat(maps))
                if chunks.convolver and filters is not None:
                    before, maps = maps, chunks.scratch("unpooled", *chunks.unpooled) if pool else target[rows]
                    chunks.convolver.forward(before, filters, maps)
                if pool:
                    pooling.pool(maps, windows, target[rows], places[rows])
                if measured:
                    channels.measure(_flat(target[rows]), totals)
            return totals

        moments = torch.from_numpy(np.sum(spread(task, len(x)), 0) / len(_flat(target)))
        ctx.save_for_backward(x, affine, weight, y if measured else None, winners)
        ctx.pool = pool
        return y, moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_moments: Tensor) -> tuple[Tensor | None, ...]:
        (x, affine, weight, y, winners), pool = ctx.saved_tensors, ctx.pool
        needs_x, needs_affine, needs_weight = needed = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # this pass will itself be differentiated
            x, affine, weight = inputs = cast(Any, [t if t is None else t.view_as(t) for t in (x, affine, weight)])
            outputs, wanted = _plain(x, affine, weight, pool), list(compress(inputs, needed))
            found = iter(torch.autograd.grad(outputs, wanted, (grad, grad_moments), create_graph=True))
            return *(next(found) if need else None for need in needed), None, None
        grad_x = empty(x)
        source, upstream, target, places = nhwc(x), nhwc(grad), nhwc(grad_x), winners.numpy()
        terms = None if affine is None else affine.detach().numpy()
        goes_on = needs_x or needs_affine
        filters = convolution.filters(weight, x.dtype, transposed=True) if weight is not None and goes_on else None
        windows = pool_geometry(pool) if pool else ()
        result = None if y is None else nhwc(y)
        through_moments = (grad_moments.numpy() * [[1], [2]] / len(_flat(upstream))).astype(np.float32)
        steps = {"measure": y, "pool": pool, "convolve": weight, "activate": affine}
        last = [name for name, part in steps.items() if part is not None][-1]

        def task(share: slice) -> tuple[np.ndarray, Tensor | None]:
            chunks, totals = _Chunks(share, x, weight), np.zeros((2, x.shape[1]))

            def place(step: str, rows: slice, shape: tuple[int, ...]) -> np.ndarray:
                return target[rows] if step == last else chunks.scratch(step, *shape)

            for rows in chunks:
                flow, maps = upstream[rows], source[rows]
                if result is not None:
                    flow = place("measure", rows, flow.shape[1:])
                    channels.measure_backward(_flat(upstream[rows]), _flat(result[rows]), through_moments, _flat(flow))
                if pool:
                    before, flow = flow, place("pool", rows, chunks.unpooled)
                    pooling.unpool(before, windows, flow, places[rows])
                if chunks.convolver:
                    if terms is not None and needs_weight:
                        maps = chunks.scratch("active", *maps.shape[1:])
                        channels.activate(_flat(source[rows]), terms, _flat(maps))
                    before, flow = flow, place("convolve", rows, maps.shape[1:])
                    chunks.convolver.backward(maps if needs_weight else None, before, filters, flow)
                if terms is not None and goes_on:
                    channels.activate_backward(_flat(flow), _flat(source[rows]), terms, _flat(target[rows]), totals)
            return totals, chunks.convolver.grad_weight() if chunks.convolver and needs_weight else None

        by_affine, by_weight = zip(*spread(task, len(x)), strict=True)
        return (
            grad_x if needs_x else None,
            torch.from_numpy(np.sum(by_affine, 0)).float() if needs_affine else None,
            sum(by_weight[1:], by_weight[0]) if needs_weight else None,
            None,
            None,
        )
