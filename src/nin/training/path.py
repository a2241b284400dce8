"""How a run is computed: its precision, and on a GPU its kernels. A resumed run goes on as it began, where it can."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from nin import kernels
from nin.console import log
from nin.devices import fastest_convolutions, full_precision, has_bf16
from nin.training.distributed import Team
from nin.training.plan import Plan
from nin.training.run import Checkpoint


def trains_in_bf16(plan: Plan, device: torch.device, start: Checkpoint | None) -> bool:
    possible = plan.recipe.precision == "auto" and has_bf16(device)
    if start is None or start.bf16 is None:
        return possible
    if start.bf16 and not possible:
        log.warning(f"This run began in bfloat16, which {device} lacks. It goes on in float32.")
    return start.bf16 and possible


@contextmanager
def computing_on(device: torch.device, bf16: bool) -> Iterator[None]:
    """PyTorch and the allocator as training wants them, until the block ends."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.enable_grad(),
        nullcontext() if bf16 else full_precision(device),
        fastest_convolutions(device),
        kernels.keeping_freed_memory() if device.type == "cpu" else nullcontext(),
        kernels.working_on(kernels.Job(images=0)),  # for the few passes around the steps, which are a job of their own
    ):
        yield


class KernelPath:
    """Tells the kernels how long the run is, and says what came of that after the first step."""

    def __init__(self, plan: Plan, team: Team, start: Checkpoint | None, graphed: bool) -> None:
        self._began_fused = start.fused if start else None
        images: float = (plan.steps - (start.step if start else 0)) * plan.batch_size / team.size
        if self._began_fused is not None:
            images = math.inf if self._began_fused else 0
        self._job = kernels.Job(images=images, graphed=graphed)
        self._on_gpu = team.device.type == "cuda"
        self._announced = False

    @property
    def fused(self) -> bool | None:
        """Whether the GPU's kernels run the steps. None on a CPU, which leaves a later GPU free to choose."""
        return self._job.fused if self._on_gpu or self._job.launchers else None

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with kernels.working_on(self._job):
            yield
        if not self._announced:
            self._announced = True
            self._announce()

    def _announce(self) -> None:
        if self._began_fused and not self.fused:
            log.warning("This run began on the fused GPU kernels, and goes on without them. Its rounding will differ.")
        elif self._began_fused is False and self.fused:
            log.warning("This run began on plain modules, and goes on with fused kernels. Its rounding will differ.")
        elif self.fused:
            log.info("Kernels: fused")
        elif self._began_fused is False and self._job.too_short:
            log.info("Kernels: plain modules, on which this run began")
        elif self._job.too_short:
            log.info("Kernels: plain modules, as this run is too short to repay fused ones. NIN_KERNELS=on uses them.")
