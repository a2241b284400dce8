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
from nin.kernels.gpu.launch import Compiler, Launcher, Tuner, Witness
from nin.kernels.gpu.trial import DROP_RATE, Named, Trial
from nin.kernels.gpu.verdicts import Outcome, Settings, Verdict

_IMAGES, _LONGEST_SIDE = 16, 128  # of the batch that is compared, in float64
_FEW_PROCESSORS = 2
_MASK_SHAPE = (4, 8, 32, 32)

# Errors are parts of a tensor's norm. Going forward, the kernels may err twice as much as the plain modules do in the
# same precision, and by some slack more. In bfloat16 the named networks' gradients err by up to 0.04.
_TIMES_PLAIN = 2
_SLACK, _SLACK_IN_FLOAT32 = 5e-3, 1e-4
_GRADIENT_ERROR, _GRADIENT_ERROR_IN_BFLOAT16 = 0.02, 0.1


def checked(card: Card, case: Case, x: Tensor) -> Outcome:
    """The cached verdict, or a new one."""
    verdict, kept_in = verdicts.load(card, case), None
    if verdict is None:
        log.info(f"Checking the fused kernels on the {card.name}. This is done once for a network and a batch size.")
    try:
        with _apart(x.device):
            if verdict is None:
                verdict = _examine(card, case, x)
                kept_in = verdicts.save(card, case, verdict)
            else:
                if not verdict.objection:
                    _rehearse(card, case, x, verdict.settings)
                kept_in = verdicts.path_of(card, case)
    except torch.OutOfMemoryError:  # no fault of theirs, so it is not kept
        verdict = Verdict(objection="there was too little free memory to check them")
    except Exception as error:  # whatever a compiler or a driver raises
        first_time = verdict is None
        verdict = Verdict(objection=verdicts.failure(error))
        if first_time:
            kept_in = verdicts.save(card, case, verdict)
    return Outcome(verdict, None if verdict.objection else Launcher(card, verdict.settings), kept_in)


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
    if objection := _slowness(timed, launcher, graphed=True):
        return Verdict(objection=objection)
    return Verdict(eager_objection=_slowness(timed, launcher, graphed=False), settings=tuner.settings)


def _slowness(trial: Trial, launcher: Launcher, graphed: bool) -> str | None:
    ours = cards.seconds(partial(trial.fused, launcher), graphed)
    theirs = cards.seconds(trial.plain, graphed)
    if ours < theirs:
        return None
    where = "here" if graphed else "outside a CUDA graph"
    return f"they are slower {where} ({ours * 1000:.4g} ms against {theirs * 1000:.4g})"


def _rehearse(card: Card, case: Case, x: Tensor, settings: dict[str, Settings]) -> None:
    """Load kernels that passed before. Triton's own cache may be gone, and its compiler with it."""
    trial = Trial.create(case, x.shape, x.device, by_input=x.requires_grad)
    _compile(card, _small_trial(case, x), settings)
    trial.fused(Launcher(card, settings))  # at full size, which readies cuDNN for a CUDA graph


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
    in_float64 = trial.in_float64()
    exact, stock = in_float64.plain(launcher).forward, trial.plain(launcher).forward
    # On a card of few processors each program walks over many tiles, as it does in a large batch.
    for card in launcher.card, launcher.card._replace(processors=_FEW_PROCESSORS):
        witness = Witness(card, launcher.settings)
        ours = trial.fused(witness)
        if name := _wrong_result(ours.forward, stock, exact, trial.case):
            return f"they disagree with the plain modules on the {name}"
        if not ours.gradients:
            continue
        if name := _wrong_gradient(ours.gradients, in_float64.plain_along(witness).gradients, trial.case):
            return f"they disagree with the plain modules on the gradient for the {name}"
    return None


def _wrong_result(ours: Named, stock: Named, exact: Named, case: Case) -> str | None:
    slack = _SLACK_IN_FLOAT32 if case.precision == "tf32x3" else _SLACK
    for name, truth in exact.items():
        allowed = _TIMES_PLAIN * (stock[name] - truth).norm() + slack * truth.norm()
        if not _is_within(ours[name], truth, allowed):
            return name
    return None


def _wrong_gradient(ours: Named, exact: Named, case: Case) -> str | None:
    error = _GRADIENT_ERROR_IN_BFLOAT16 if case.dtype == torch.bfloat16 else _GRADIENT_ERROR
    largest = max(truth.norm().item() for truth in exact.values())
    for name, truth in exact.items():
        norm = truth.norm().item()
        if norm < 1e-9 * largest:  # it cancels, as a bias does under batch norm, and only rounding is left
            norm = largest
        if not _is_within(ours[name], truth, error * norm):
            return name
    return None


def _is_within(ours: Tensor, truth: Tensor, allowed: Tensor | float) -> bool:
    """False for a NaN too."""
    return bool((ours - truth).norm() <= allowed)


def _drops_fairly(trial: Trial, launcher: Launcher) -> bool:
    """The comparison takes its masks from the kernels, so they need a test of their own."""
    for step in trial.steps:
        if step.drop:
            dropped = fused_dropout(trial.x.new_ones(_MASK_SHAPE), step.drop, launcher) == 0
            if abs(dropped.float().mean().item() - DROP_RATE) > 0.02:  # eight standard deviations
                return False
    return True
