"""What training minimises and counts, for the step and for validation alike."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nin.training.plan import Plan


class Tally(NamedTuple):
    """Sums over some images. On the device they are one tensor, in this order."""

    loss: float
    right: float
    images: float


class Objective:
    def __init__(self, plan: Plan) -> None:
        self.smoothing, self.task = plan.recipe.label_smoothing, plan.card.task

    def loss(self, logits: Tensor, labels: Tensor, smoothed: bool = True) -> Tensor:
        """Summed over the images. The labels may be a teacher's probabilities."""
        smoothing = self.smoothing if smoothed else 0.0
        if self.task.is_multi_label:
            targets = labels * (1 - smoothing) + smoothing / 2
            return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        return F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="sum")

    def tally(self, loss: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        """A teacher's probabilities count as their likeliest answer."""
        if self.task.is_multi_label:
            right = ((logits > 0) == (labels >= 0.5)).all(1).sum()
        elif labels.is_floating_point():
            right = (logits.argmax(1) == labels.argmax(1)).sum()
        else:
            right = (logits.argmax(1) == labels).sum()
        return torch.stack([loss, right.float(), loss.new_full((), len(labels))])

    def is_blank(self, logits: Tensor) -> Tensor:
        """Whether the ReLU before the mean is off for nearly every image."""
        return (logits == 0).all(1).float().mean() > 0.95

    def blank_classes(self, logits: Tensor) -> Tensor:
        """Those for which it is off in every image."""
        if self.task.is_presence:  # it has no such ReLU
            return logits.new_zeros(logits.shape[1], dtype=torch.bool)
        return (logits == 0).all(0)
