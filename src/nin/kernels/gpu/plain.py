"""What the stages compute, by the calls that the plain modules make."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from nin.kernels.gpu.forms import Drop, Pool, Step
from nin.kernels.padded import safe_to_average


def plain(
    x: Tensor,
    steps: Sequence[Step],
    dropout: Callable[[Tensor, Drop], Tensor],
    after_convolution: Callable[[Tensor, Step], Tensor] | None = None,
) -> Tensor:
    for step in steps:
        form, weights = step.form, step.weights
        if form.conv:
            x = F.conv2d(x, step.filters, weights.bias, form.conv.window.stride, form.conv.window.padding)
            if after_convolution:
                x = after_convolution(x, step)
        if form.pool:
            x = _pooled(x, form.pool)
        if kept := step.statistics:
            x = F.batch_norm(
                x, kept.mean, kept.variance, weights.gamma, weights.beta, form.measures, kept.momentum, kept.eps
            )
        if form.relu:
            x = x.relu()
        if step.drop:
            x = dropout(x, step.drop)
        if form.mean:
            x = x.mean((2, 3))
    return x


def _pooled(x: Tensor, pool: Pool) -> Tensor:
    window = pool.window
    geometry = (window.tall, window.wide), window.stride, window.padding
    if pool.maximum:
        return F.max_pool2d(x, *geometry, ceil_mode=window.ceil)
    if window.padding != (0, 0):
        x = safe_to_average(x)
    return F.avg_pool2d(x, *geometry, ceil_mode=window.ceil, count_include_pad=False)


def stock_dropout(x: Tensor, drop: Drop) -> Tensor:
    return F.dropout(x, drop.rate)
