"""SGD, Adam and Muon behind one step. Rates arrive as tensors and nothing waits on the host, for CUDA graphs."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nin.layers.maxout import Maxout
from nin.models.network import Network
from nin.training.muon import orthogonalized
from nin.training.recipe import Recipe

_ADAM_BETAS = (0.8, 0.95)


@dataclass(frozen=True)
class Rule:
    kind: str
    factor: float
    decay: float
    momentum: float | None = None  # in place of the recipe's


class Optimizer:
    def __init__(self, network: Network, recipe: Recipe, bf16: bool = False) -> None:
        self.nesterov, self.bf16 = recipe.nesterov, bf16
        self.constrained = [module for module in network.modules() if isinstance(module, Maxout)]
        self.groups: dict[Rule, dict[str, Tensor]] = defaultdict(dict)
        self.state: dict[str, Tensor] = {"steps": torch.zeros((), device=next(network.parameters()).device)}
        for prefix, module in network.named_modules():
            for leaf, p in module.named_parameters(recurse=False):
                name = f"{prefix}.{leaf}"
                if not p.requires_grad:
                    continue
                rule = _rule(recipe, network, module, name, p)
                self.groups[rule][name] = p
                self.state[f"{name}.velocity"] = torch.zeros_like(p)
                if rule.kind == "adam":
                    self.state[f"{name}.square"] = torch.zeros_like(p)
                if rule.kind == "muon":
                    self.state[f"{name}.norm"] = p.detach().norm()

    @torch.no_grad()
    def step(self, rate: Tensor, momentum: Tensor) -> None:
        self.state["steps"] += 1
        for rule, named in self.groups.items():
            live = {name: p for name, p in named.items() if p.grad is not None}
            if live:
                getattr(self, f"_{rule.kind}")(live, rate * rule.factor, rule.momentum or momentum, rule.decay)
        for module in self.constrained:
            module.constrain()

    def _lists(self, named: dict[str, Tensor], *slots: str) -> tuple[list[Tensor], ...]:
        grads = [p.grad for p in named.values() if p.grad is not None]
        return list(named.values()), grads, *([self.state[f"{name}.{slot}"] for name in named] for slot in slots)

    def _sgd(self, named: dict[str, Tensor], rate: Tensor, momentum: Any, decay: float) -> None:
        """As Keras, cuda-convnet and pylearn2 have it, with the rate inside the velocity."""
        weights, grads, velocities = self._lists(named, "velocity")
        steps = torch._foreach_mul(torch._foreach_add(grads, weights, alpha=decay), -rate)
        torch._foreach_mul_(velocities, momentum)
        torch._foreach_add_(velocities, steps)
        if self.nesterov:
            torch._foreach_add_(weights, steps)
        torch._foreach_add_(weights, torch._foreach_mul(velocities, momentum) if self.nesterov else velocities)

    def _adam(self, named: dict[str, Tensor], rate: Tensor, momentum: Any, decay: float) -> None:
        weights, grads, means, squares = self._lists(named, "velocity", "square")
        (first, second), steps = _ADAM_BETAS, self.state["steps"]
        torch._foreach_lerp_(means, grads, 1 - first)
        torch._foreach_mul_(squares, second)
        torch._foreach_addcmul_(squares, grads, grads, 1 - second)
        scales = torch._foreach_sqrt(squares)
        torch._foreach_add_(scales, 1e-8)
        if decay:
            torch._foreach_mul_(weights, 1 - rate * decay)
        corrected = rate * (1 - second**steps).sqrt() / (1 - first**steps)
        torch._foreach_addcdiv_(weights, torch._foreach_mul(means, -corrected), scales)

    def _muon(self, named: dict[str, Tensor], rate: Tensor, momentum: Any, decay: float) -> None:
        """Each weight is held at its first norm, so `rate` is the step's length relative to it."""
        weights, grads, velocities, norms = self._lists(named, "velocity", "norm")
        torch._foreach_mul_(velocities, momentum)
        torch._foreach_add_(velocities, grads)
        ahead = torch._foreach_add(torch._foreach_mul(velocities, momentum), grads)
        directions = orthogonalized([_matrix(g) for g in ahead], self.bf16)
        torch._foreach_mul_(weights, torch._foreach_div(norms, torch._foreach_norm(weights)))
        for weight, direction, length in zip(weights, directions, torch._foreach_mul(norms, rate), strict=True):
            rows = weight.permute(0, 2, 3, 1)
            rows.addcmul_(direction.reshape(rows.shape), length, value=-(len(weight) ** -0.5))


def _matrix(filters: Tensor) -> Tensor:
    return filters.permute(0, 2, 3, 1).flatten(1)  # a view, for channels-last weights


def _rule(recipe: Recipe, network: Network, module: nn.Module, name: str, p: Tensor) -> Rule:
    spec, is_weight = network.architecture, name.endswith("weight") and p.ndim > 1
    in_class_layer = module is network.class_layer
    factor = 1.0 if name.startswith("head.") else recipe.conv_lr
    factor *= recipe.backbone_lr if name.startswith("body.backbone.") else 1.0
    factor *= 1.0 if is_weight else recipe.bias_lr
    factor *= recipe.class_lr if in_class_layer or module is network.map_layer else 1.0
    decay = recipe.weight_decay if is_weight else 0.0
    if recipe.optimizer != "muon" or (is_weight and isinstance(module, nn.Conv2d) and not in_class_layer):
        return Rule(recipe.optimizer, factor, decay)
    # What Muon leaves. SGD does best, but needs the steady gradients that batch norm with a fixed scale gives.
    if spec.norm and not spec.norm.learn_scale and spec.has_maps and not spec.bias:
        by_classes = min(max(spec.classes / 10, 0.5), 10)  # a class's gradient shrinks as the classes multiply
        return Rule("sgd", factor * (0.38 * by_classes if is_weight else 7.7), decay, 0.85)
    return Rule("adam", factor * (0.03 if is_weight else 0.2), decay)
