"""The training loop."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from nin import kernels
from nin.console import clock, log, progress
from nin.data.dataset import Dataset, Images
from nin.errors import InputError, LearningError, some
from nin.inference.torch_engine import batch_size
from nin.models.model import Model
from nin.training.distributed import Team
from nin.training.feed import Feed
from nin.training.graph import Graphed
from nin.training.objective import Objective, Tally
from nin.training.path import KernelPath
from nin.training.plan import Plan
from nin.training.run import Checkpoint, Row, Run
from nin.training.step import Step

_STEPS_BETWEEN_CHECKS = 50  # on a GPU, where a look at the loss stalls the queue
_SETTLE_IMAGES = 1024
_MOST_LINES = 20
_STEPS_TO_LEARN = 100  # a shorter run is a trial, from which nothing is expected
_PROBE_IMAGES, _LEAST_SPREAD = 64, 0.05


def fit(
    model: Model, plan: Plan, dataset: Dataset, team: Team, run: Run, start: Checkpoint | None, bf16: bool
) -> list[Row]:
    """Train `model` in place, from the start or from a checkpoint, and return the metrics of every epoch."""
    model.to(team.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    feed, step = Feed(dataset.to_learn, plan, team), Step(model, plan, team, bf16)
    graphed = team.device.type == "cuda" and team.size == 1 and _capturable(plan)
    advance = Graphed(step) if graphed else step
    path = KernelPath(plan, team, start, graphed)
    scoring = kernels.Job(images=plan.epochs * sum(len(dataset.splits[s]) for s in _scored(plan, dataset)) / team.size)
    state = model.state_dict(prefix="model.") | {f"optimizer.{name}": t for name, t in step.optimizer.state.items()}
    state["dead_steps"] = step.dead_steps
    done, history = (start.step, start.history) if start else (0, [])
    if start:
        _restore(state | {"tally": step.tally if team.leads else step.tally.clone()}, start)
    run.log(history, 0)
    began = time.monotonic() - (start.seconds if start else 0)
    every, saved = float(os.environ.get("NIN_CHECKPOINT_SECONDS", "60")), time.monotonic()

    with _signals() as signals, progress("Training", plan.steps * plan.batch_size, done * plan.batch_size) as tick:
        for batch in feed.batches(done):
            if plan.size_at(done) != step.size:  # a graph holds one size
                step.size = plan.size_at(done)
                advance = Graphed(step) if graphed else step
            _seed_dropout(plan, done, team)
            with path.stepping():
                advance(batch)
            tick(plan.batch_size)
            done += 1
            epoch_over = done % plan.steps_per_epoch == 0
            interrupted = bool(signals) and team.size == 1  # ranks can stop only at a step where all of them look
            if not (epoch_over or interrupted or team.device.type == "cpu" or done % _STEPS_BETWEEN_CHECKS == 0):
                continue

            wishes = torch.tensor([bool(signals), time.monotonic() - saved >= every], device=team.device)
            *sums, dead, stop, due = team.sum(torch.cat([step.tally, step.dead_steps[None], wishes])).tolist()
            tally = Tally(*sums)
            _check_health(plan, done, tally.loss, dead / team.size)
            if epoch_over:
                if done == plan.steps and plan.recipe.settle_norm:
                    _settle_norm(model, feed, bf16)
                row = {"epoch": len(history) + 1, "step": done, "lr": batch.rates[0].item()}
                row |= {"train_loss": tally.loss / tally.images, "train_accuracy": tally.right / tally.images}
                with kernels.working_on(scoring):
                    row |= _scores(model, plan, dataset, team, bf16)
                history.append(row | {"seconds": round(time.monotonic() - began, 2)})
                run.log(history, len(history) - 1)
                _say(history[-1], plan)
                step.tally.zero_()
                tally = Tally(0.0, 0.0, 0.0)
            # Epochs shorter than a second are not each worth a write.
            if stop or due or done == plan.steps or (epoch_over and time.monotonic() - saved > 1):
                _check_health(plan, done, float(sum(t.sum() * 0 for t in state.values())), 0)
                tensors = state | {"tally": torch.tensor(tally)}
                run.save(Checkpoint(done, time.monotonic() - began, history, tensors, bf16, path.fused))
                saved = time.monotonic()
            if stop:
                break
    if signals or done < plan.steps:  # also for a signal that came during the last step, or its validation
        advice = " It is saved: repeat the command with --resume to go on." if run.folder else ""
        log.warning(f"Stopped at step {done:,} of {plan.steps:,}.{advice}")
        raise KeyboardInterrupt if signal.SIGINT in signals else SystemExit(128 + signal.SIGTERM)
    _check_it_looks(model, feed, bf16)
    return history


def _seed_dropout(plan: Plan, done: int, team: Team) -> None:
    seed = int(np.random.SeedSequence([plan.seed, 3, done]).generate_state(1)[0])
    if team.device.type == "cuda":
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed + (team.rank << 32))
    # The CPU's kernels give each rank its own part of one mask. Plain modules would give them all the same part.
    torch.default_generator.manual_seed(seed if kernels.cpu_kernels_are_on() else seed + team.rank)


def _capturable(plan: Plan) -> bool:
    """A timm network may wait on the host, and recomputation reads the generator's state; a graph allows neither."""
    spec = plan.card.architecture
    return not spec.backbone and all(block.kind != "unshared" for block in spec.blocks)


@torch.no_grad()
def _restore(state: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    if {name: t.shape for name, t in state.items()} != {name: t.shape for name, t in checkpoint.tensors.items()}:
        raise InputError("The checkpoint does not belong to this run's network. Delete it to start the run afresh.")
    for name, tensor in state.items():
        tensor.copy_(checkpoint.tensors[name])


@contextmanager
def _signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM, so that the step can end first. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and received and "RANK" not in os.environ:
            raise KeyboardInterrupt
        received.append(number)

    watched = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in watched}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _check_health(plan: Plan, done: int, loss: float, dead_steps: float) -> None:
    where = f"in epoch {-(-done // plan.steps_per_epoch)}"
    remedy = f"Start a new run with a lower --lr than {plan.lr:g}, or with the default recipe."
    if not math.isfinite(loss):
        raise LearningError(f"Training diverged {where}: the loss or the weights are no longer finite.", remedy)
    patience = min(3, plan.steps) if done == plan.steps else min(max(plan.steps_per_epoch, 5), 20)
    if dead_steps >= patience:
        classes = len(plan.card.classes)
        raise LearningError(
            f"Training collapsed {where}: a layer's ReLUs have all died, so no gradient flows and the loss would stay "
            f"near ln({classes}) = {math.log(classes):.4f} for good.",
            remedy,
        )


@torch.no_grad()
def _check_it_looks(model: Model, feed: Feed, bf16: bool) -> None:
    """Without batch norm a run may sit at ln(classes) with its gradients alive, and recover. It must not end there."""
    plan, device = feed.plan, feed.team.device
    if plan.steps < _STEPS_TO_LEARN:
        return
    present, one_of_each = np.unique(feed.images.strata(), return_index=True)
    probe = feed.images.take(np.union1d(feed.order(0).ravel()[:_PROBE_IMAGES], one_of_each))
    logits = torch.cat([_logits(model.eval(), x, device, bf16) for x in probe.batches(batch_size(plan.card, device))])
    model.train()
    if logits.std(0).max() < _LEAST_SPREAD:
        raise LearningError(
            "Training ended with a model that gives every image nearly the same answer: it has collapsed, or had not "
            "begun to learn.",
            f"Start a new run with more epochs, another --lr than {plan.lr:g}, or the default recipe.",
        )
    blank = np.flatnonzero(Objective(plan).blank_classes(logits).cpu().numpy())
    if dead := [plan.card.classes[i] for i in np.intersect1d(blank, present)]:
        log.warning(
            f"The ReLU before the mean has died for {len(dead)} of {len(present)} classes, so their maps are blank: "
            f"{some(dead, 10)}. Try another --seed, or the default recipe."
        )


@torch.no_grad()
def _settle_norm(model: Model, feed: Feed, bf16: bool) -> None:
    """Replace batch norm's running statistics, which trail the weights and saw augmented images, with fresh ones."""
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)}
    size, index = feed.plan.batch_size, feed.order(0).ravel()[:_SETTLE_IMAGES]
    model.eval()
    for i, chosen in enumerate(np.array_split(index, max(1, len(index) // size)) if norms else [], 1):
        for norm in norms:
            norm.train().momentum = 1 / i
        _logits(model, feed.images.pixels(chosen), feed.team.device, bf16)
    for norm, momentum in norms.items():
        norm.momentum = momentum


def _scored(plan: Plan, dataset: Dataset) -> list[str]:
    """The splits that are scored after each epoch."""
    wanted = ("val", "test") if plan.recipe.show_test else ("val",)
    return [split for split in wanted if dataset.splits.get(split)]


def _scores(model: Model, plan: Plan, dataset: Dataset, team: Team, bf16: bool) -> Row:
    row: Row = {}
    model.eval()
    for split in _scored(plan, dataset):
        images = dataset.splits[split]
        own = images.take(np.arange(len(images))[team.share(len(images))])
        tally = Tally(*team.sum(_totals(model, own, Objective(plan), team, bf16)).tolist())
        row |= {f"{split}_loss": tally.loss / len(images), f"{split}_accuracy": tally.right / len(images)}
    model.train()
    return row


@torch.no_grad()
def _totals(model: Model, images: Images, objective: Objective, team: Team, bf16: bool) -> Tensor:
    totals, size = torch.zeros(3, device=team.device), batch_size(model.card, team.device)
    for pixels, labels in zip(images.batches(size), torch.as_tensor(images.labels).long().split(size), strict=False):
        logits, labels = _logits(model, pixels, team.device, bf16), labels.to(team.device)
        totals += objective.tally(objective.loss(logits, labels, smoothed=False), logits, labels)
    return totals


def _logits(model: Model, pixels: np.ndarray, device: torch.device, bf16: bool) -> Tensor:
    x = model.prepare(torch.from_numpy(pixels).to(device))
    with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
        return model.network(x).float()


def _say(row: Row, plan: Plan) -> None:
    epoch = int(row["epoch"])
    if epoch % -(-plan.epochs // _MOST_LINES) == 0 or epoch == plan.epochs:
        scores = [f"{s} {row[f'{s}_accuracy']:.2%}" for s in ("train", "val", "test") if f"{s}_accuracy" in row]
        count = f"{epoch:>{len(str(plan.epochs))}}/{plan.epochs}"
        log.info("  ".join([f"Epoch {count}", f"loss {row['train_loss']:.4f}", *scores, clock(row["seconds"])]))
