"""A timm network under an mlpconv classifier."""

import difflib
import math
from collections.abc import Iterable
from types import ModuleType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nin import kernels
from nin.errors import InputError
from nin.models.spec import PATCH

REACH = 6.0  # standard deviations, beyond which a frozen backbone's cells are clipped


def _timm(name: str) -> ModuleType:
    try:
        import timm
    except ImportError:
        raise InputError(f"The backbone {name} needs timm. Install it with: pip install timm") from None
    if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
        close = difflib.get_close_matches(name, timm.list_pretrained(), 3)
        raise InputError(f"timm has no network {name!r}. Try {' or '.join(close or ['resnet18.a1_in1k'])}.")
    return timm


class Backbone(nn.Module):
    """The convolutional part of a timm network. It is built untrained, so that loading a model downloads nothing."""

    def __init__(self, name: str, in_channels: int, **settings: Any) -> None:
        super().__init__()
        self.name, self.in_channels = name, in_channels
        self.settings = {"in_chans": in_channels, "num_classes": 0} | settings
        self.net = _timm(name).create_model(name, **self.settings)
        kernels.adopt(self.net)

    def forward(self, x: Tensor) -> Tensor:
        return self.net.forward_features(x)

    def output_shape(self, channels: int, size: tuple[int, int]) -> tuple[int, tuple[int, int]]:
        try:
            with torch.no_grad():
                shape = self.eval()(torch.zeros(1, channels, *size)).shape
        except (RuntimeError, AssertionError):
            shape = torch.Size()
        self.train()
        if len(shape) != 4 or shape[1] != self.net.num_features:
            raise InputError(
                f"{self.name} gives no feature maps for {size[0]}x{size[1]} pixels. "
                "Choose auto, a convolutional network such as resnet18.a1_in1k, or a larger size."
            )
        return shape[1], (shape[2], shape[3])

    def load_pretrained(self) -> tuple[Tensor, Tensor]:
        """Take the published weights, and return the mean and deviation, in 0..255, that they expect."""
        try:
            trained = _timm(self.name).create_model(self.name, True, **self.settings)
        except Exception as error:  # the hub's client has error types of its own
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"Could not get the weights of {self.name}: {reason}") from None
        self.net.load_state_dict(trained.state_dict())
        mean, deviation = (255 * torch.tensor(trained.pretrained_cfg[key]) for key in ("mean", "std"))
        return (mean, deviation) if len(mean) == self.in_channels else (mean.mean(), deviation.mean())


class FrozenBackbone(Backbone):
    """A vision transformer's tokens, as maps with a cell for each patch, standardised. It never trains."""

    patch: int
    mean: Tensor
    deviation: Tensor

    def _freeze(self, patch: int, width: int) -> None:
        self.requires_grad_(False)
        self.patch = patch
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def output_shape(self, channels: int, size: tuple[int, int]) -> tuple[int, tuple[int, int]]:
        if size[0] % self.patch or size[1] % self.patch:
            raise InputError(f"{self.name} needs a size whose sides are multiples of {self.patch}.")
        return len(self.mean), (size[0] // self.patch, size[1] // self.patch)

    def fit(self, batches: Iterable[Tensor]) -> None:
        """Measure the mean and the deviation."""
        raise NotImplementedError


class TappedBackbone(FrozenBackbone):
    """Some inner layers, side by side."""

    def __init__(self, name: str, in_channels: int, size: tuple[int, int], taps: tuple[int, ...]) -> None:
        super().__init__(name, in_channels, img_size=size, features_only=True, out_indices=taps)
        self._freeze(self.net.feature_info.reduction()[0], sum(self.net.feature_info.channels()))

    def forward(self, x: Tensor) -> Tensor:
        return ((self._raw(x) - self.mean[:, None, None]) / self.deviation[:, None, None]).clamp(-REACH, REACH)

    def _raw(self, x: Tensor) -> Tensor:
        return torch.cat(self.net(x), 1).float()

    @torch.no_grad()
    def fit(self, batches: Iterable[Tensor]) -> None:
        cells = torch.cat([self._raw(x) for x in batches])
        self.mean.copy_(cells.mean((0, 2, 3)))
        self.deviation.copy_(cells.std((0, 2, 3), correction=0) + 1e-3)


class AttendingBackbone(FrozenBackbone):
    """Each cell carries the class token too, and counts for as much as that token attends to it in the last layer.

    The class token knows best what an image shows, but not where, and late layers spread that knowledge over every
    patch. Its attention knows where. The mean of these cells is thus a good summary, and each one's share in it points.
    """

    def __init__(
        self, name: str, in_channels: int, size: tuple[int, int], taps: tuple[int, ...], cell: int | None = None
    ) -> None:
        seen = (size[0] // cell * PATCH, size[1] // cell * PATCH) if cell else size
        super().__init__(name, in_channels, img_size=seen)
        self.taps = taps
        self._freeze(cell or self.net.patch_embed.patch_size[0], (1 + len(taps)) * self.net.embed_dim)

    def coarsen(self, most_cells: float) -> None:
        """Look at images in fewer patches, which is quicker and a little less exact. The maps then fit no grid."""
        patches = self.net.patch_embed
        scale = math.sqrt(most_cells / patches.num_patches)
        if scale < 1:
            sides = zip(patches.grid_size, patches.patch_size, strict=True)
            self.net.set_input_size(img_size=tuple(max(1, round(count * scale)) * side for count, side in sides))

    def forward(self, x: Tensor) -> Tensor:
        tokens, weights = self._tokens_and_weights(x)
        cells = (tokens - self.mean) / self.deviation * weights
        return cells.unflatten(1, self.net.patch_embed.grid_size).permute(0, 3, 1, 2)

    def _tokens_and_weights(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each patch. An image's weights have a mean of 1."""
        vit, last = self.net, max(self.taps)
        if x.shape[2:] != (size := vit.patch_embed.img_size):  # on CIFAR-10, bilinear would cost two points
            x = F.interpolate(x, size, mode="bicubic", antialias=size[0] < x.shape[2])
        wanted = sorted({*self.taps, last - 1})
        found = vit.forward_intermediates(
            x, indices=wanted, return_prefix_tokens=True, output_fmt="NLC", intermediates_only=True
        )
        patches = {layer: own for layer, (own, _) in zip(wanted, found, strict=True)}
        summaries = {layer: prefix[:, :1] for layer, (_, prefix) in zip(wanted, found, strict=True)}
        parts = [summaries[last].expand_as(patches[last]), *(patches[layer] for layer in self.taps)]
        tokens = torch.cat([vit.norm(part) for part in parts], 2)
        attention = _attention(vit.blocks[last], summaries[last - 1], patches[last - 1])
        return tokens.float(), attention.float() * tokens.shape[1]

    @torch.no_grad()
    def fit(self, batches: Iterable[Tensor]) -> None:
        """One deviation serves all the features, since a few labels do best with the proportions that they have."""
        pairs = map(self._tokens_and_weights, batches)
        pooled = torch.cat([(tokens * weights).mean(1) for tokens, weights in pairs])
        self.mean.copy_(pooled.mean(0))
        self.deviation.fill_((pooled - self.mean).square().mean().sqrt() + 1e-3)


def _attention(block: Any, summary: Tensor, patches: Tensor) -> Tensor:
    """That of a transformer block's class token, over the patches, as the mean of its heads."""
    heads = block.attn.num_heads
    query = block.attn.qkv(block.norm1(summary)).unflatten(2, (3, heads, -1))[:, :, 0]
    keys = block.attn.qkv(block.norm1(patches)).unflatten(2, (3, heads, -1))[:, :, 1]
    return ((query * keys).sum(3) * block.attn.scale).softmax(1).mean(2, keepdim=True)
