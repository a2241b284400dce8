"""A stand-in for a user's network and batch: the same forms, with random numbers of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nin.kernels.gpu.forms import Case, Drop, Form, Statistics, Step, Weights
from nin.kernels.gpu.fused import fused, fused_dropout
from nin.kernels.gpu.launch import Launcher, Witness
from nin.kernels.gpu.plain import plain, stock_dropout

DROP_RATE = 0.25  # not a half, at which keeping and dropping could be swapped unseen

Named = dict[str, Tensor]


class Results(NamedTuple):
    forward: Named  # the output and the running statistics
    gradients: Named


@dataclass(frozen=True)
class Trial:
    """The user's own weights would not do: where they are dead or zero, any kernel agrees."""

    case: Case
    x: Tensor
    steps: list[Step]

    @classmethod
    def create(cls, case: Case, shape: Sequence[int], device: torch.device, by_input: bool = True) -> "Trial":
        """With `by_input`, a case that learns takes its input's gradient too."""
        generator = torch.Generator(device).manual_seed(0)
        normal = partial(torch.randn, generator=generator, device=device)
        # Each image has a colour of its own, so that its gradients add up over its pixels, and rounding does not.
        x = (normal(tuple(shape)) + normal((*shape[:2], 1, 1))).to(case.input_dtype)
        if case.channels_last:
            x = x.to(memory_format=torch.channels_last)
        steps = [_random_step(place, form, case, normal) for place, form in enumerate(case.forms)]
        return cls(case, x.requires_grad_(case.learns and by_input), steps)

    def fused(self, launcher: Launcher) -> Results:
        return self._results(lambda steps: fused(self.x, steps, self.case, launcher))

    def plain(self, masks_from: Launcher | None = None) -> Results:
        """With a launcher, dropout takes the masks that the kernels draw."""
        dropout = partial(fused_dropout, launcher=masks_from) if masks_from else stock_dropout
        return self._results(lambda steps: plain(self.x, steps, dropout))

    def plain_along(self, witness: Witness) -> Results:
        """The plain modules, with each convolution's values replaced by the kernels' own.

        Rounding then switches no ReLU and no pool's winner. In bfloat16 that alone moves a gradient by up to a third.
        """

        def replaced(x: Tensor, step: Step) -> Tensor:
            product, rectified = witness.products[step.place]
            values = product.to(x.dtype)
            if step.weights.bias is not None and not rectified:
                values = values + step.weights.bias.detach()[:, None, None]
            return values + (x - x.detach())  # their values, with the plain gradient

        dropout = partial(fused_dropout, launcher=witness)
        return self._results(lambda steps: plain(self.x, steps, dropout, replaced))

    def in_float64(self) -> "Trial":
        steps = []
        for step in self.steps:
            weights = Weights(*(None if weight is None else _double(weight) for weight in step.weights))
            kept = step.statistics
            if kept is not None:
                kept = kept._replace(mean=kept.mean.double(), variance=kept.variance.double())
            steps.append(step._replace(weights=weights, statistics=kept))
        return Trial(self.case, _double(self.x), steps)

    def _results(self, forward: Callable[[list[Step]], Tensor]) -> Results:
        case = self.case
        steps = [step.with_own_statistics() if step.form.measures else step for step in self.steps]
        autocast = case.dtype != case.weight_dtype or case.dtype != case.input_dtype
        with (
            torch.set_grad_enabled(case.learns),
            torch.autocast(self.x.device.type, case.dtype if autocast else None, autocast, cache_enabled=False),
        ):
            y = forward(steps)
        results = {"output": y.detach()}
        leaves = {"input": self.x}
        for step in steps:
            if step.statistics:
                results[f"running mean of stage {step.place}"] = step.statistics.mean
                results[f"running variance of stage {step.place}"] = step.statistics.variance
            for name, weight in step.weights._asdict().items():
                if weight is not None:
                    leaves[f"{name} of stage {step.place}"] = weight
        leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        if not leaves:
            return Results(results, {})
        # The output is its own gradient, as under a loss of half its square.
        gradients = torch.autograd.grad(y, list(leaves.values()), y.detach())
        return Results(results, dict(zip(leaves, gradients, strict=True)))


def _double(tensor: Tensor) -> Tensor:
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def _random_step(place: int, form: Form, case: Case, normal: Callable[..., Tensor]) -> Step:
    def vector(mean: float) -> Tensor:
        return (mean + 0.1 * normal(form.width)).to(case.weight_dtype)

    weights: dict[str, Tensor] = {}
    statistics = drop = None
    if conv := form.conv:
        filters = normal(conv.outputs, conv.inputs, conv.window.tall, conv.window.wide)
        filters *= (2 / filters[0].numel()) ** 0.5
        layout = torch.channels_last if case.channels_last else torch.contiguous_format
        weights["filters"] = filters.to(case.weight_dtype, memory_format=layout)
        if conv.bias:
            weights["bias"] = vector(0.1)
    if form.norm:
        weights |= {"gamma": vector(1), "beta": vector(0.1)}
        batches = normal(()).long()
        statistics = Statistics(vector(0), vector(1), batches, momentum=0.3, eps=1e-5)
    if form.drops:
        drop = Drop(DROP_RATE, seed=(normal(1).abs() * 2**58).long())
    for name, weight in weights.items():
        weight.requires_grad_(case.learns and (place, name) not in case.frozen)
    return Step(place, form, Weights(**weights), statistics, drop)
