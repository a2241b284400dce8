"""One training step."""

import torch
from torch import Tensor

from nin import kernels
from nin.data.augment_batch import augment
from nin.models.model import Model
from nin.training.distributed import Team
from nin.training.feed import Batch
from nin.training.objective import Objective
from nin.training.optimizer import Optimizer
from nin.training.plan import Plan


class Step:
    """Augment, run forward and backward, and update. It reads nothing back from the device."""

    def __init__(self, model: Model, plan: Plan, team: Team, bf16: bool) -> None:
        self.model, self.plan, self.team, self.bf16 = model, plan, team, bf16
        self.network = team.wrap(model.network)
        self.optimizer = Optimizer(model.network, plan.recipe, bf16)
        self.objective = Objective(plan)
        self.size = plan.card.architecture.size  # at which the network sees the images
        self.first_weight = next(p for p in model.network.parameters() if p.requires_grad)
        self.tally = torch.zeros(3, device=team.device)  # this epoch's `Tally`
        self.dead_steps = torch.zeros((), device=team.device)  # in a row, up to now

    def __call__(self, batch: Batch) -> None:
        plan, count = self.plan, len(batch.labels)
        x = augment(self.model.prepare(batch.pixels), batch.draws, plan.augmentation, self.size)
        autocast = torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False)
        with autocast, kernels.batch_share(self.team.share(plan.batch_size).start):
            logits = self.network(x).float()
        loss = self.objective.loss(logits, batch.labels)
        self.network.zero_grad()
        (loss * (self.team.size / plan.batch_size)).backward()
        self.optimizer.step(batch.rates[0], batch.rates[1])
        with torch.no_grad():
            self.tally += self.objective.tally(loss, logits, batch.labels)
            self.dead_steps.add_(1).mul_(self._is_dead(logits) & (loss > 0.01 * count))

    def _is_dead(self, logits: Tensor) -> Tensor:
        """The ReLU before the mean is off for nearly every image, or some layer lets no gradient through."""
        assert self.first_weight.grad is not None
        return self.objective.is_blank(logits) | (self.first_weight.grad == 0).all()
