"""A timm network under an mlpconv classifier."""

import difflib
from collections.abc import Iterable
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor, nn

from nin import kernels
from nin.errors import InputError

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
    """Some inner layers of a vision transformer, as maps with a cell for each patch, standardised. It never trains."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, in_channels: int, size: tuple[int, int], taps: tuple[int, ...]) -> None:
        super().__init__(name, in_channels, img_size=size, features_only=True, out_indices=taps)
        self.requires_grad_(False)
        self.patch = self.net.feature_info.reduction()[0]
        width = sum(self.net.feature_info.channels())
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, x: Tensor) -> Tensor:
        return ((self._raw(x) - self.mean[:, None, None]) / self.deviation[:, None, None]).clamp(-REACH, REACH)

    def _raw(self, x: Tensor) -> Tensor:
        return torch.cat(self.net(x), 1).float()

    def output_shape(self, channels: int, size: tuple[int, int]) -> tuple[int, tuple[int, int]]:
        if size[0] % self.patch or size[1] % self.patch:
            raise InputError(f"{self.name} needs a size whose sides are multiples of {self.patch}.")
        return len(self.mean), (size[0] // self.patch, size[1] // self.patch)

    @torch.no_grad()
    def fit(self, batches: Iterable[Tensor]) -> None:
        cells = torch.cat([self._raw(x) for x in batches])
        self.mean.copy_(cells.mean((0, 2, 3)))
        self.deviation.copy_(cells.std((0, 2, 3), correction=0) + 1e-3)
