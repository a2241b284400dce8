"""From maps to logits: global average pooling, and the dense layers that it replaces."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nin import kernels
from nin.layers.maxout import MaxoutLinear


class GlobalAveragePooling(kernels.Mean):
    """Each map's mean: (batch, classes, height, width) to (batch, classes)."""


class GlobalOddsPooling(nn.Module):
    """log(mean(exp(map))): the odds are the global average of the cells' odds, so that a few cells can decide."""

    def forward(self, maps: Tensor) -> Tensor:
        cells = maps.float()
        highest = cells.amax((2, 3), keepdim=True).detach()
        return (cells - highest).exp().mean((2, 3)).log() + highest.flatten(1)


class BlankMap(nn.Module):
    """Sets one map to zero: that of the background, against which the others are measured."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, maps: Tensor) -> Tensor:
        is_blank = torch.arange(maps.shape[1], device=maps.device) == self.index
        return maps.masked_fill(is_blank[:, None, None], 0)


class DenseHead(nn.Module):
    """Flatten, then dense layers down to the logits, with dropout before each.

    Hidden layers end in a ReLU, or are maxout layers if `pieces` is over 1.
    """

    def __init__(
        self,
        in_features: int,
        classes: int,
        hidden: Sequence[int] = (),
        *,
        dropout: float = 0.0,
        pieces: int = 1,
        max_norm: float | None = None,
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleList(
            MaxoutLinear(inputs, outputs, pieces=pieces if i < len(hidden) else 1, max_norm=max_norm)
            for i, (inputs, outputs) in enumerate(zip([in_features, *hidden], [*hidden, classes], strict=True))
        )

    def forward(self, maps: Tensor) -> Tensor:
        x = maps.flatten(1)
        for layer in self.layers:
            x = layer(kernels.run([self.dropout], x[:, :, None, None]).flatten(1))
            if layer.pieces == 1 and layer is not self.layers[-1]:
                x = x.relu()
        return x


@torch.no_grad()
def dense_to_conv(dense: nn.Linear, size: tuple[int, int] = (1, 1)) -> nn.Conv2d:
    """The convolution that computes what `dense` does on flattened maps of `size`, and slides over larger ones."""
    channels, left_over = divmod(dense.in_features, size[0] * size[1])
    if left_over:
        raise ValueError(f"{dense.in_features} features are not a whole number of {size[0]}x{size[1]} maps.")
    conv = nn.Conv2d(channels, dense.out_features, size, bias=dense.bias is not None).to(dense.weight)
    conv.load_state_dict(dense.state_dict() | {"weight": dense.weight.view_as(conv.weight)})
    return conv
