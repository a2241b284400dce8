"""A run of stages as one operation for autograd."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nin.kernels.gpu.forms import Case, Drop, Step, Weights
from nin.kernels.gpu.forward import forward
from nin.kernels.gpu.launch import Launcher
from nin.kernels.gpu.plain import plain
from nin.kernels.gpu.pooling import pool
from nin.kernels.gpu.tape import Flow, Maps, Tape, new_maps

_STORED = object()  # in place of a tensor that autograd is keeping


def fused(x: Tensor, steps: Sequence[Step], case: Case, launcher: Launcher) -> Tensor:
    """What the stages' modules give, in the memory format of `x`."""
    weights = [weight for step in steps for weight in step.weights]
    with torch.cuda.device_of(x):  # Triton launches on the current device
        y = _Fused.apply(x.contiguous(memory_format=torch.channels_last), steps, case, launcher, *weights)
    return y if case.channels_last else y.contiguous()


def fused_dropout(x: Tensor, drop: Drop, launcher: Launcher) -> Tensor:
    """Dropout in stock operations, with the mask that the kernels draw from this seed."""
    tape = Tape(launcher=launcher, dtype=torch.float32, precision="tf32", keeps=False, wanted=set(), wants_input=False)
    ones = new_maps(x, x.shape, torch.float32).fill_(1)
    mask, _ = pool(Maps(ones), 0, tape, drop=drop)
    return x * (mask.values != 0) / (1 - drop.rate)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, steps: Sequence[Step], case: Case, launcher: Launcher, *weights: Any) -> Tensor:
        wanted = {key for key, needed in zip(_keys(steps), ctx.needs_input_grad[4:], strict=True) if needed}
        tape = Tape(
            launcher=launcher,
            dtype=case.dtype,
            precision=case.precision,
            keeps=case.learns,
            wanted=wanted,
            wants_input=ctx.needs_input_grad[0],
        )
        y = forward(x, steps, tape)
        # Autograd keeps the tensors, so that it notices changes to them, and checkpointing can drop them.
        tensors: list[Tensor] = []
        ctx.entries = _swapped(tuple(tape.entries), lambda part: _store(part, tensors))
        ctx.save_for_backward(x, *weights, *tensors)
        ctx.steps, ctx.tape = steps, replace(tape, entries=[])
        return y

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        tape, keys = replace(ctx.tape, gradients={}), _keys(ctx.steps)
        x, *tensors = ctx.saved_tensors
        weights = dict(zip(keys, tensors, strict=False))
        if torch.is_grad_enabled():  # this pass will itself be differentiated
            by_input = _differentiable(x, weights, ctx.steps, by_output, tape)
        else:
            entries = list(_swapped(ctx.entries, partial(_restore, tensors=iter(tensors[len(keys) :]))))
            # From here on the entries alone hold the maps, so each is freed once it has served.
            del x, tensors
            ctx.maybe_clear_saved_tensors()
            layout = torch.channels_last if by_output.ndim == 4 else torch.contiguous_format
            flow = Flow(by_output.contiguous(memory_format=layout))
            while entries:
                flow = entries.pop().backward(flow, tape)
            by_input = flow.values if tape.wants_input else None
        by_weights = [tape.gradients[key] if key in tape.wanted else None for key in keys]
        return by_input, None, None, None, *by_weights


def _keys(steps: Sequence[Step]) -> list[tuple[int, str]]:
    return [(step.place, name) for step in steps for name in Weights._fields]


def _differentiable(
    x: Tensor, weights: dict[tuple[int, str], Any], steps: Sequence[Step], by_output: Tensor, tape: Tape
) -> Tensor | None:
    """The same backward pass through stock operations. The weights' gradients go on the tape."""
    x = x.view_as(x)  # fresh nodes, so that each gradient counts this use of its tensor alone
    wanted = {key: weights[key].view_as(weights[key]) for key in sorted(tape.wanted)}
    again = []
    for step in steps:
        own = Weights(*(wanted.get((step.place, name), weights[step.place, name]) for name in Weights._fields))
        again.append(step.with_own_statistics()._replace(weights=own))
    with torch.autocast(x.device.type, tape.dtype, enabled=tape.dtype != torch.float32):
        y = plain(x, again, partial(fused_dropout, launcher=tape.launcher))
    inputs = [*wanted.values(), x] if tape.wants_input else list(wanted.values())
    gradients = torch.autograd.grad(y, inputs, by_output, create_graph=True)
    tape.gradients.update(zip(wanted, gradients, strict=False))
    return gradients[-1] if tape.wants_input else None


def _swapped(value: Any, swap: Callable[[Any], Any]) -> Any:
    """Nested tuples, named or not, with `swap` applied to all else that they hold."""
    parts = [_swapped(part, swap) if isinstance(part, tuple) else swap(part) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)


def _store(part: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(part, Tensor):
        return part
    tensors.append(part)
    return _STORED


def _restore(part: Any, tensors: Iterator[Tensor]) -> Any:
    return next(tensors) if part is _STORED else part
