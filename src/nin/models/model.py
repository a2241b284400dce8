"""A network with its preprocessing and its card: raw pixels in, calibrated logits and maps out."""

from collections import OrderedDict

import numpy as np
from torch import Tensor, nn

from nin import kernels, layers
from nin.errors import InputError
from nin.models.card import Card
from nin.models.network import Network, build
from nin.models.summary import find_grid

MAX_ZCA_VALUES = 64 * 64 * 3


class Model(nn.Module):
    def __init__(self, card: Card, network: Network) -> None:
        super().__init__()
        self.card = card
        self.preprocess = _preprocessing(card)
        self.network = network
        # Fingerprints of the images that it was trained ("train") and validated ("val") on.
        self.seen: dict[str, np.ndarray] = {}

    @classmethod
    def create(cls, card: Card) -> "Model":
        """An untrained model, with the place of its map cells written on its card."""
        network = build(card.architecture)
        return cls(card.replace(grid=find_grid(network)) if card.architecture.has_maps else card, network)

    def prepare(self, pixels: Tensor) -> Tensor:
        """uint8 NHWC images as the network's input."""
        return self.preprocess(pixels.permute(0, 3, 1, 2).float())

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._answers(self.network.features(self.prepare(pixels)))

    def with_embedding(self, pixels: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The logits, the maps, and the mean over each image of what the class layer reads."""
        before, rest = self.network.halves()
        hidden = kernels.run(before, self.prepare(pixels))
        return *self._answers(kernels.run(rest, hidden)), hidden.float().mean((2, 3))

    def _answers(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.card.architecture.has_maps:
            return self.network.head(features).float() / self.card.temperature, None
        maps = features.float() / self.card.temperature
        return self.network.head(maps), maps


def _preprocessing(card: Card) -> nn.Sequential:
    channels, (height, width) = card.architecture.channels, card.architecture.size
    steps: OrderedDict[str, nn.Module]
    if card.preprocessing == "gcn-zca":
        if channels * height * width > MAX_ZCA_VALUES:
            raise InputError(
                f"ZCA takes at most {MAX_ZCA_VALUES:,} values an image (64x64 in colour), and {height}x{width} has "
                f"{channels * height * width:,}. Use a smaller size, or another recipe."
            )
        steps = OrderedDict(gcn=layers.GlobalContrastNorm(), zca=layers.ZCA((channels, height, width)))
    elif card.preprocessing == "local-contrast":
        steps = OrderedDict(gcn=layers.GlobalContrastNorm(1.0), lcn=layers.LocalContrastNorm())
    else:
        steps = OrderedDict(standardize=layers.Standardize(channels))
    return nn.Sequential(steps)
