"""Pooling with more padding below and to the right, as Keras's "same" has under an even window."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LopsidedMaxPool2d(nn.MaxPool2d):
    def __init__(self, window: int, stride: int, padding: tuple[int, int], extra: tuple[int, int]) -> None:
        super().__init__(window, stride, padding)
        self.sides = _sides(padding, extra)

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(F.pad(x, self.sides, value=-torch.inf), self.kernel_size, self.stride)


class LopsidedAvgPool2d(nn.AvgPool2d):
    """The padding counts for nothing in a mean."""

    def __init__(self, window: int, stride: int, padding: tuple[int, int], extra: tuple[int, int]) -> None:
        super().__init__(window, stride, padding)
        self.sides = _sides(padding, extra)

    def forward(self, x: Tensor) -> Tensor:
        return self._padded_mean(x) / self._padded_mean(torch.ones_like(x[:, :1]))

    def _padded_mean(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(x, self.sides), self.kernel_size, self.stride)


def _sides(padding: tuple[int, int], extra: tuple[int, int]) -> tuple[int, int, int, int]:
    """Left, right, top and bottom."""
    return padding[1], padding[1] + extra[1], padding[0], padding[0] + extra[0]
