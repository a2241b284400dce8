"""A frozen first layer that whitens small patches, which shortens training severalfold."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nin import kernels


class WhiteningStem(kernels.Chain):
    """The leading principal components of image patches at unit variance, each with both signs, then a ReLU.

    It has `2 * components` outputs and no padding. Until `fit` is called it holds a cosine basis, which is near the
    principal components of most pictures.
    """

    def __init__(self, in_channels: int, components: int, kernel_size: int = 2, stride: int = 1) -> None:
        super().__init__()
        if components > in_channels * kernel_size**2:
            raise ValueError(f"A patch of {in_channels * kernel_size**2} values has no {components} components.")
        self.conv = nn.Conv2d(in_channels, 2 * components, kernel_size, stride, bias=False).requires_grad_(False)
        self.relu = nn.ReLU()
        if not self.conv.weight.is_meta:
            basis = torch.kron(_cosines(in_channels), torch.kron(_cosines(kernel_size), _cosines(kernel_size)))
            steps = torch.arange(kernel_size)
            roughness = (torch.arange(in_channels)[:, None, None] + steps[:, None] + steps).flatten()
            self._set((basis * (1 + roughness[:, None]) / 3)[roughness.argsort(stable=True)])

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        """Whiten the patches of these images, which are preprocessed as the network will get them."""
        window = self.conv.kernel_size[0]
        patches = images.unfold(2, window, window).unfold(3, window, window).permute(0, 2, 3, 1, 4, 5)
        patches = patches.flatten(3).flatten(0, 2).cpu().double()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        self._set((directions / (variances + 5e-4).sqrt()).T.flip(0))

    def _set(self, filters: Tensor) -> None:
        filters = filters[: self.conv.out_channels // 2]
        self.conv.weight.copy_(torch.cat([filters, -filters]).view(self.conv.weight.shape))


def _cosines(count: int) -> Tensor:
    steps = torch.arange(count)
    return F.normalize(torch.cos(torch.pi * steps[:, None] * (steps + 0.5) / count), dim=1)
