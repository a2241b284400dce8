"""The self-check. Kernels run on a card only once they have compiled there, agreed with the plain modules, and won."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from nin.console import log
from nin.kernels.gpu import card as cards
from nin.kernels.gpu import verdicts
from nin.kernels.gpu.card import Card
from nin.kernels.gpu.forms import Case, takes
from nin.kernels.gpu.fused import fused_dropout
from nin.kernels.gpu.launch import Compiler, Launcher, Tuner
from nin.kernels.gpu.trial import DROP_RATE, Results, Trial
from nin.kernels.gpu.verdicts import Settings, Verdict

_IMAGES, _LONGEST_SIDE = 16, 128  # of the batch that is compared, in float64
_FEW_PROCESSORS = 2
_MASK_SHAPE = (4, 8, 32, 32)

# A result may be off by twice what the plain modules are in the same precision, and by this part of its norm more.
# A gradient needs more room, since rounding can switch a ReLU or change the winner of a pool.
_TIMES_PLAIN = 2
_SLACK_FORWARD, _SLACK_BACKWARD = 1e-4, 1e-2


def checked_launcher(card: Card, case: Case, x: Tensor) -> Launcher | None:
    """A launcher with this case's settings. Or None, with a line that says why."""
    verdict, kept_in = verdicts.load(card, case), None
    if verdict is None:
        log.info(f"Checking the fused kernels on the {card.name}. This is done once for a network and a batch size.")
    try:
        with _apart(x.device):
            if verdict is None:
                verdict = _examine(card, case, x)
                kept_in = verdicts.save(card, case, verdict)
            elif verdict.objection:
                kept_in = verdicts.path_of(card, case)
            else:
                _rehearse(card, case, x, verdict.settings)
    except torch.OutOfMemoryError:  # no fault of theirs, so it is not kept
        verdict = Verdict(objection="there was too little free memory to check them")
    except Exception as error:  # whatever a compiler or a driver raises
        first_time = verdict is None
        verdict = Verdict(objection=verdicts.failure(error))
        if first_time:
            kept_in = verdicts.save(card, case, verdict)
    if verdict.objection:
        verdicts.announce(card, verdict.objection, kept_in)
        return None
    return Launcher(card, verdict.settings)


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """Out of reach of the caller's modes, and leaving its random state as it was."""
    gpus = [device] if device.type == "cuda" else []
    with (
        torch.cuda.device(device if gpus else -1),
        torch.random.fork_rng(gpus),
        torch.inference_mode(False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),  # in place of a checkpoint's
    ):
        yield
    torch.cuda.empty_cache()


def _examine(card: Card, case: Case, x: Tensor) -> Verdict:
    small = _small_trial(case, x)
    _compile(card, small, {})
    tuner = Tuner(card)
    Trial.create(case, x.shape, x.device).fused(tuner)
    launcher = Launcher(card, tuner.settings)
    if objection := _disagreement(small, launcher):
        return Verdict(objection=objection)

    timed = Trial.create(case, x.shape, x.device, by_input=x.requires_grad)
    ours = cards.seconds(partial(timed.fused, launcher), case.graphed)
    theirs = cards.seconds(timed.plain, case.graphed)
    if ours >= theirs:
        return Verdict(objection=f"they are slower here ({ours * 1000:.4g} ms against {theirs * 1000:.4g})")
    return Verdict(speedup=theirs / ours, settings=tuner.settings)


def _rehearse(card: Card, case: Case, x: Tensor, settings: dict[str, Settings]) -> None:
    """Load kernels that passed before. Triton's own cache may be gone, and its compiler with it."""
    small = _small_trial(case, x)
    _compile(card, small, settings)
    small.fused(Launcher(card, settings))


def _small_trial(case: Case, x: Tensor) -> Trial:
    """A kernel is compiled for widths and windows, so a few small images test the very code that a batch gets."""
    _, channels, height, width = x.shape
    shape = (_IMAGES, channels, min(height, _LONGEST_SIDE), min(width, _LONGEST_SIDE))
    return Trial.create(case, shape if takes(case.forms, shape) else x.shape, x.device)


def _compile(card: Card, trial: Trial, settings: dict[str, Settings]) -> None:
    compiler = Compiler(card, settings)
    trial.fused(compiler)
    compiler.compile()


def _disagreement(trial: Trial, launcher: Launcher) -> str | None:
    if not _drops_fairly(trial, launcher):
        return "their dropout keeps the wrong share of values"
    exact, stock = trial.in_float64().plain(launcher), trial.plain(launcher)
    # On a card of few processors each program walks over many tiles, as it does in a large batch.
    crowded = Launcher(launcher.card._replace(processors=_FEW_PROCESSORS), launcher.settings)
    for ours in trial.fused(launcher), trial.fused(crowded):
        if name := _first_wrong(ours, stock, exact):
            return f"they disagree with the plain modules on the {name}"
    return None


def _first_wrong(ours: Results, stock: Results, exact: Results) -> str | None:
    for name, truth in exact.items():
        slack = _SLACK_BACKWARD if name.startswith("gradient") else _SLACK_FORWARD
        allowed = _TIMES_PLAIN * (stock[name] - truth).norm() + slack * truth.norm()
        if not (ours[name] - truth).norm() <= allowed:  # a NaN fails too
            return name
    return None


def _drops_fairly(trial: Trial, launcher: Launcher) -> bool:
    """The comparison takes its masks from the kernels, so they need a test of their own."""
    for step in trial.steps:
        if step.drop:
            dropped = fused_dropout(trial.x.new_ones(_MASK_SHAPE), step.drop, launcher) == 0
            if abs(dropped.float().mean().item() - DROP_RATE) > 0.02:  # eight standard deviations
                return False
    return True
