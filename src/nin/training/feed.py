"""The batches of a run. Each is a function of the seed and the step alone, so a run can resume anywhere."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nin.data.dataset import Images
from nin.parallel import mapped
from nin.training.distributed import Team
from nin.training.plan import Plan
from nin.training.recipe import value_at

_RESIDENT_PART = 0.4  # of a GPU's free memory, which the images may take


class Batch(NamedTuple):
    pixels: Tensor
    labels: Tensor  # or a teacher's probabilities
    draws: Tensor
    rates: Tensor  # the learning rate and the momentum


class Feed:
    """Images stay on the GPU if they fit. Otherwise a thread gathers them from memory, or the mapped store, ahead."""

    def __init__(self, images: Images, plan: Plan, team: Team) -> None:
        self.images, self.plan, self.team = images, plan, team
        self.share = team.share(plan.batch_size)
        self.order = lru_cache(2)(self._order)
        self._turn = np.random.default_rng([plan.seed, 0]).random(len(images)) < 0.5
        self._resident: Tensor | None = None
        shape = (len(images), *images.pixels(slice(1)).shape[1:])
        if team.device.type == "cuda" and np.prod(shape) < _RESIDENT_PART * torch.cuda.mem_get_info(team.device)[0]:
            self._resident = torch.empty(shape, dtype=torch.uint8, device=team.device)
            for target, pixels in zip(self._resident.split(1024), images.batches(1024), strict=True):
                target.copy_(torch.from_numpy(pixels))

    def _order(self, epoch: int) -> np.ndarray:
        """The epoch's images as full batches. The last one is filled from the start."""
        rng, labels = np.random.default_rng([self.plan.seed, 1, epoch]), self.images.strata()
        order = rng.permutation(len(labels))
        if self.plan.recipe.balance:  # a class's share grows with the root of its size
            edges = np.cumsum(np.bincount(labels)[labels[order]] ** -0.5)
            marks = (np.arange(len(order)) + rng.random()) * edges[-1] / len(order)
            order = rng.permutation(order[edges.searchsorted(marks).clip(max=len(order) - 1)])
        return np.resize(order, (-(-len(order) // self.plan.batch_size), self.plan.batch_size))

    def _on_host(self, step: int) -> Batch:
        plan = self.plan
        epoch, i = divmod(step, plan.steps_per_epoch)
        index = self.order(epoch)[i]
        rng = np.random.default_rng([plan.seed, 2, step])
        draws = plan.augmentation.draw(rng, self._turn[index] ^ bool(epoch % 2), plan.card.architecture.size)
        index, done = index[self.share], step / plan.steps
        rates = np.array([plan.lr * value_at(plan.recipe.schedule, done), value_at(plan.recipe.momentum, done)], "f")
        pixels = self.images.pixels(index) if self._resident is None else index
        return Batch(*map(torch.from_numpy, (pixels, self.images.targets(index), draws[self.share], rates)))

    def batches(self, first_step: int) -> Iterator[Batch]:
        device = self.team.device
        for batch in mapped(self._on_host, range(first_step, self.plan.steps), workers=1):
            if device.type == "cuda":
                batch = Batch(*(t.pin_memory().to(device, non_blocking=True) for t in batch))
            else:
                batch = Batch(*(t.to(device) for t in batch))
            yield batch if self._resident is None else batch._replace(pixels=self._resident[batch.pixels])
