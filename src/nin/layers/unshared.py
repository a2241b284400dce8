"""The mlpconv with a private perceptron for every pair of an input map and an output map."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

PIECE_VALUES = 1 << 22  # hidden values alive at once


class UnsharedMLPConv2d(nn.Module):
    """Output map k is `relu(b[k] + sum over c of v[k, c] . relu(W[k, c] patch[c] + a[k, c]))`.

    `hidden_weight` is W, with each window flattened; `hidden_bias` is a, `weight` v and `bias` b. The hidden maps
    number `in_channels * out_channels * hidden`, so they are computed a few images and output maps at a time, and
    again in the backward pass.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int | None = None,
        *,
        hidden: int = 16,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, stride
        self.padding = kernel_size // 2 if padding is None else padding
        units = (out_channels, in_channels, hidden)
        first, second = 6**0.5 / kernel_size, (6 / (in_channels * hidden)) ** 0.5  # He's bounds
        self.hidden_weight = nn.Parameter(torch.empty(*units, kernel_size**2).uniform_(-first, first))
        self.hidden_bias = nn.Parameter(torch.zeros(units))
        self.weight = nn.Parameter(torch.empty(units).uniform_(-second, second))
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        outputs, inputs, hidden = self.weight.shape
        per_map = inputs * hidden * x.shape[2] * x.shape[3]
        maps = min(outputs, max(1, PIECE_VALUES // per_map))
        batches = [x] if torch.compiler.is_exporting() else x.split(max(1, PIECE_VALUES // (per_map * maps)))
        rows = [
            torch.cat([self._recomputed(images, slice(k, k + maps)) for k in range(0, outputs, maps)], 1)
            for images in batches
        ]
        return F.relu(torch.cat(rows) + self.bias[:, None, None].to(rows[0].dtype))

    def _recomputed(self, x: Tensor, maps: slice) -> Tensor:
        inputs = x, self.hidden_weight[maps], self.hidden_bias[maps], self.weight[maps]
        return checkpoint(self._sums, *inputs, use_reentrant=False) if torch.is_grad_enabled() else self._sums(*inputs)

    def _sums(self, x: Tensor, hidden_weight: Tensor, hidden_bias: Tensor, weight: Tensor) -> Tensor:
        """As batched matrix products, which run three times as fast as a convolution with a group per input map."""
        (maps, inputs, hidden), window, stride = weight.shape, self.kernel_size, self.stride
        patches = F.pad(x, (self.padding,) * 4).unfold(2, window, stride).unfold(3, window, stride)
        columns = patches.permute(1, 4, 5, 0, 2, 3).reshape(inputs, window**2, -1)
        filters, biases = (t.transpose(0, 1).flatten(1, 2) for t in (hidden_weight, hidden_bias[..., None]))
        units = torch.baddbmm(biases, filters, columns).relu_().view(inputs * maps, hidden, -1)
        sums = weight.transpose(0, 1).reshape(-1, 1, hidden) @ units
        return sums.view(inputs, maps, -1, *patches.shape[2:4]).sum(0).transpose(0, 1)
