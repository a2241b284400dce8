"""Maxout (Goodfellow et al., 2013): each output is the largest of several affine pieces."""

import torch
from torch import Tensor, nn

from nin import kernels


class Maxout(nn.Module):
    """What the two maxout layers share. The pieces of one output are neighbours in `affine`'s weight."""

    def __init__(self, affine: nn.Conv2d | nn.Linear, pieces: int, max_norm: float | None) -> None:
        super().__init__()
        self.affine, self.pieces, self.max_norm = affine, pieces, max_norm

    def forward(self, x: Tensor) -> Tensor:
        return kernels.run([self.affine], x).unflatten(1, (-1, self.pieces)).max(2).values

    @torch.no_grad()
    def constrain(self) -> None:
        """Shrink every filter longer than `max_norm` to that length. Call it after each optimiser step."""
        if self.max_norm is not None:
            self.affine.weight.renorm_(2, 0, self.max_norm)


class MaxoutConv2d(Maxout):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int | None = None,
        *,
        pieces: int = 2,
        max_norm: float | None = None,
    ) -> None:
        padding = kernel_size // 2 if padding is None else padding
        super().__init__(nn.Conv2d(in_channels, out_channels * pieces, kernel_size, stride, padding), pieces, max_norm)


class MaxoutLinear(Maxout):
    """Dense maxout on (batch, features). With one piece it is a dense layer under the max-norm constraint."""

    def __init__(self, in_features: int, out_features: int, *, pieces: int = 2, max_norm: float | None = None) -> None:
        super().__init__(nn.Linear(in_features, out_features * pieces), pieces, max_norm)
