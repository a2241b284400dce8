"""Preprocessing of float NCHW images. What is fitted lives in buffers, so it is stored with the weights."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Standardize(nn.Module):
    """Subtract a mean and divide by a deviation, per channel. Until fitted it takes 0..255 to 0..1."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("deviation", torch.full((channels,), 255.0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean[:, None, None]) / self.deviation[:, None, None]

    def fit(self, batches: Iterable[Tensor]) -> None:
        count, sums = 0, torch.zeros(2, len(self.mean), dtype=torch.float64)
        for x in batches:
            pixels = x.permute(0, 2, 3, 1).flatten(1, 2)  # summed over images first, where the memory is contiguous
            sums += torch.stack([pixels.sum(0), pixels.square().sum(0)]).cpu().double().sum(1)
            count += pixels.shape[0] * pixels.shape[1]
        mean, square = sums / count
        self.mean.copy_(mean)
        self.deviation.copy_((square - mean**2).clamp(min=1).sqrt())  # a constant channel stays finite


class GlobalContrastNorm(nn.Module):
    """Subtract each image's mean and scale it to the L2 norm `scale`. A blank image stays blank."""

    def __init__(self, scale: float = 55.0) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        x = x - x.amin((1, 2, 3), keepdim=True)  # so that rounding in the mean leaves nothing of a blank image
        x = x - x.mean((1, 2, 3), keepdim=True)
        divisor = x.square().sum((1, 2, 3), keepdim=True).sqrt() / self.scale
        return x / torch.where(divisor < 1e-8, 1.0, divisor)


class ZCA(nn.Module):
    """Subtract the training mean of each value and multiply by `(covariance + regularizer * I) ** -0.5`."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, shape: tuple[int, int, int], regularizer: float = 0.1) -> None:
        super().__init__()
        features = shape[0] * shape[1] * shape[2]
        self.regularizer = regularizer
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("matrix", torch.zeros(features, features).fill_diagonal_(1))

    def forward(self, x: Tensor) -> Tensor:
        return ((x.flatten(1) - self.mean) @ self.matrix).unflatten(1, x.shape[1:])

    def fit(self, batches: Iterable[Tensor]) -> None:
        count, total, products = 0, torch.zeros_like(self.mean), torch.zeros_like(self.matrix)
        half, pivot = len(total) // 2, None
        for x in batches:
            pivot = x.flatten(1).mean(0) if pivot is None else pivot  # keeps the covariance from cancelling
            rows = x.flatten(1) - pivot
            count, total = count + len(rows), total + rows.sum(0)
            products[:, :half].addmm_(rows.T, rows[:, :half])  # `eigh` reads the lower triangle only
            products[half:, half:].addmm_(rows[:, half:].T, rows[:, half:])
        assert pivot is not None
        mean = total / count
        variances, directions = torch.linalg.eigh((products / count - torch.outer(mean, mean)).cpu())
        self.mean.copy_(pivot + mean)
        self.matrix.copy_(directions * (variances.clamp(min=0) + self.regularizer).rsqrt() @ directions.T)


class LocalContrastNorm(nn.Module):
    """Per channel, `(x - G*x) / max(d, mean(d), 1e-4)`, with G a Gaussian window and `d = sqrt(G*x**2)`."""

    window: Tensor

    def __init__(self, size: int = 7, sigma: float = 2.0) -> None:
        super().__init__()
        line = torch.exp(-((torch.arange(size, device="cpu") - size // 2) ** 2) / (2 * sigma**2))
        self.register_buffer("window", torch.outer(line, line) / line.sum() ** 2)

    def forward(self, x: Tensor) -> Tensor:
        channels = x.shape[1]
        window = self.window.expand(channels, 1, -1, -1)
        mean, square = (F.conv2d(v, window, padding=len(self.window) // 2, groups=channels) for v in (x, x * x))
        energy = square.clamp(min=0).sqrt()
        return (x - mean) / torch.maximum(energy, energy.mean((2, 3), keepdim=True)).clamp(min=1e-4)
