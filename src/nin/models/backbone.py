"""A timm network under an mlpconv classifier."""

import difflib
from types import ModuleType

import torch
from torch import Tensor, nn

from nin import kernels
from nin.errors import InputError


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

    def __init__(self, name: str, in_channels: int) -> None:
        super().__init__()
        self.name, self.in_channels = name, in_channels
        self.net = _timm(name).create_model(name, in_chans=in_channels, num_classes=0)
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
                "Choose a convolutional network, such as resnet18.a1_in1k, or a larger size."
            )
        return shape[1], (shape[2], shape[3])

    def load_pretrained(self) -> tuple[Tensor, Tensor]:
        """Take the published weights, and return the mean and deviation, in 0..255, that they expect."""
        try:
            trained = _timm(self.name).create_model(self.name, True, in_chans=self.in_channels, num_classes=0)
        except Exception as error:  # the hub's client has error types of its own
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"Could not get the weights of {self.name}: {reason}") from None
        self.net.load_state_dict(trained.state_dict())
        mean, deviation = (255 * torch.tensor(trained.pretrained_cfg[key]) for key in ("mean", "std"))
        return (mean, deviation) if len(mean) == self.in_channels else (mean.mean(), deviation.mean())
