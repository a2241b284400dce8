"""What runs a model: PyTorch or ONNX Runtime."""

from typing import Protocol

import numpy as np

from nin.models.card import Card

Outputs = tuple[np.ndarray, np.ndarray | None]  # calibrated logits, and maps if the head is global average pooling


class Engine(Protocol):
    card: Card
    seen: dict[str, np.ndarray]
    batch_size: int

    def refresh(self) -> None:
        """Take up any change to the model's weights or modules."""

    def expect(self, images: int) -> None:
        """Learn how many images are coming, where the caller knows."""

    def __call__(self, pixels: np.ndarray) -> Outputs:
        """Run a batch of uint8 NHWC images. A fully convolutional model takes them at any size."""

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """A row of features for each image of such a batch."""


def images_per_batch(card: Card, pixels: int) -> int:
    return max(1, min(1024, pixels // card.architecture.pixels))
