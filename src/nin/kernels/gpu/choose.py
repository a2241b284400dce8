"""Choose between the fused kernels and the plain modules, for each run of stages."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from nin.kernels import jobs
from nin.kernels.gpu import card as cards
from nin.kernels.gpu import verdicts
from nin.kernels.gpu.card import Card
from nin.kernels.gpu.describe import case_of, steps_of, take_stages
from nin.kernels.gpu.forms import Case, multiply_adds
from nin.kernels.gpu.verdicts import Outcome, Verdict
from nin.kernels.jobs import Job
from nin.kernels.stages import in_turn

if TYPE_CHECKING:
    from nin.kernels.gpu.launch import Launcher

# Estimates, which only decide whether a job is too short. Stock layers on an H100 reach 2e11 to 4e11.
_MULTIPLY_ADDS_A_SECOND = 2e11  # on each of a card's processors
_PART_SAVED = 0.5
_SECONDS_TO_CHECK = 30
_SECONDS_TO_LOAD = 2  # with the verdict and the compiled kernels in their caches

_outcomes: dict[tuple[Card, Case], Outcome] = {}
_one_check_at_a_time = threading.RLock()


def step(modules: deque[nn.Module], x: Tensor, card: Card, job: Job) -> Tensor:
    """Take one or more modules from the front, and run them."""
    stages = take_stages(modules, x.shape[1]) if type(x) is Tensor and x.ndim == 4 else []
    if not stages:
        return modules.popleft()(x)
    case = case_of(stages, x)
    launcher = None
    if case is not None:
        graphed = job.graphed or cards.is_capturing()
        if (case, graphed) not in job.launchers:
            job.launchers[case, graphed] = _launcher(card, case, x, job, graphed)
        launcher = job.launchers[case, graphed]
    if case is None or launcher is None:
        return in_turn((module for stage in stages for module in stage.modules), x)
    from nin.kernels.gpu.fused import fused

    return fused(x, steps_of(stages, case, x.device), case, launcher)


def _launcher(card: Card, case: Case, x: Tensor, job: Job, graphed: bool) -> "Launcher | None":
    if jobs.switch() != "on" and _is_too_short(card, case, x.shape[2:], job):
        job.too_short = True
        return None
    with _one_check_at_a_time:
        if (card, case) not in _outcomes:
            if cards.is_capturing():  # nothing can be checked inside a CUDA graph
                return None
            _outcomes[card, case] = _checked(card, case, x)
        return _outcomes[card, case].launcher_for(card, graphed)


def _is_too_short(card: Card, case: Case, size: Sequence[int], job: Job) -> bool:
    passes = 3 if case.learns else 1
    work = job.images * passes * multiply_adds(case.forms, size)
    saving = _PART_SAVED * work / (_MULTIPLY_ADDS_A_SECOND * card.processors)
    if saving < _SECONDS_TO_LOAD:
        return True
    if saving >= _SECONDS_TO_CHECK or (card, case) in _outcomes:
        return False
    return verdicts.load(card, case) is None


def _checked(card: Card, case: Case, x: Tensor) -> Outcome:
    try:
        from nin.kernels.gpu.check import checked
    except Exception as error:  # a Triton that is broken, or too old or too new
        return Outcome(Verdict(objection=verdicts.failure(error)))
    return checked(card, case, x)
