"""One training step, and its replay from a CUDA graph."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nin import kernels
from nin.data.augment import augment
from nin.models.model import Model
from nin.training.distributed import Team
from nin.training.feed import Batch
from nin.training.optimizer import Optimizer
from nin.training.plan import Plan

_STEPS_BEFORE_CAPTURE = 3


class Step:
    """Augment, run forward and backward, and update. It reads nothing back from the device."""

    def __init__(self, model: Model, plan: Plan, team: Team, bf16: bool) -> None:
        self.model, self.plan, self.team, self.bf16 = model, plan, team, bf16
        self.network = team.wrap(model.network)
        self.optimizer = Optimizer(model.network, plan.recipe)
        self.first_weight = next(p for p in model.network.parameters() if p.requires_grad)
        self.tally = torch.zeros(3, device=team.device)  # this epoch's summed loss, right answers and images
        self.dead_steps = torch.zeros((), device=team.device)  # in a row, up to now

    def __call__(self, batch: Batch) -> None:
        plan, count = self.plan, len(batch.labels)
        x = augment(self.model.prepare(batch.pixels), batch.draws, plan.augmentation)
        autocast = torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False)
        with autocast, kernels.batch_share(self.team.share(plan.batch_size).start):
            logits = self.network(x).float()
        loss = F.cross_entropy(logits, batch.labels, label_smoothing=plan.recipe.label_smoothing, reduction="sum")
        self.network.zero_grad()
        (loss * (self.team.size / plan.batch_size)).backward()
        self.optimizer.step(batch.rates[0], batch.rates[1])
        with torch.no_grad():
            right = (logits.argmax(1) == batch.labels).sum()
            self.tally += torch.stack([loss, right.float(), loss.new_full((), count)])
            self.dead_steps.add_(1).mul_(self._is_dead(logits) & (loss > 0.01 * count))

    def _is_dead(self, logits: Tensor) -> Tensor:
        """The ReLU before the mean is off for nearly every image, or some layer lets no gradient through."""
        assert self.first_weight.grad is not None
        return ((logits == 0).all(1).float().mean() > 0.95) | (self.first_weight.grad == 0).all()


class Graphed:
    """Runs `step` as it is a few times, so that cuDNN settles, then captures it and replays it."""

    def __init__(self, step: Callable[[Batch], None]) -> None:
        self.step, self.calls = step, 0
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.inputs: Batch | None = None

    def __call__(self, batch: Batch) -> None:
        self.calls += 1
        if self.calls <= _STEPS_BEFORE_CAPTURE:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.step(batch)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.inputs is None:
            self.inputs = Batch(*(t.clone() for t in batch))
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.step(self.inputs)
        for held, new in zip(self.inputs, batch, strict=True):
            held.copy_(new)
        self.graph.replay()
