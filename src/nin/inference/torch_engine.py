"""Run a model with PyTorch, in float32 unless told otherwise."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from nin.devices import full_precision
from nin.inference.engine import Outputs, images_per_batch
from nin.kernels import Job, reuse_large_blocks, working_on
from nin.models.card import Card
from nin.models.fold import folded
from nin.models.model import Model


def batch_size(card: Card, device: torch.device) -> int:
    """On a CPU, few enough images that the allocator reuses the memory of a layer's output."""
    spec = card.architecture
    stride = spec.stem.stride if spec.stem else 4 if spec.backbone else spec.blocks[0].stride
    return images_per_batch(card, stride**2 * 1024 * (32 * torch.get_num_threads() if device.type == "cpu" else 512))


class TorchEngine:
    def __init__(self, model: Model, device: torch.device, bf16: bool = False) -> None:
        self.model, self.device, self._bf16 = model.eval(), device, bf16
        self.card, self.seen = model.card, model.seen
        self.batch_size = batch_size(model.card, device)
        self._expected = self._done = 0
        reuse_large_blocks()
        self.refresh()

    def refresh(self) -> None:
        layout = torch.channels_last
        self._folded = folded(self.model).to(self.device, memory_format=layout)  # type: ignore[call-overload]

    def expect(self, images: int) -> None:
        self._expected = images

    def __call__(self, pixels: np.ndarray) -> Outputs:
        with self._running(pixels) as batch:
            logits, maps = self._folded(batch)
        return logits.cpu().numpy(), None if maps is None else maps.cpu().numpy()

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        with self._running(pixels) as batch:
            return self._folded.with_embedding(batch)[-1].cpu().numpy()

    @contextmanager
    def _running(self, pixels: np.ndarray) -> Iterator[torch.Tensor]:
        self._done += len(pixels)
        job = Job(images=max(self._expected, self._done))  # work of unknown length is taken to be half done
        precision = torch.autocast(self.device.type, torch.bfloat16) if self._bf16 else full_precision(self.device)
        with torch.inference_mode(), precision, working_on(job):
            yield torch.from_numpy(np.require(pixels, requirements=["C", "W"])).to(self.device)
