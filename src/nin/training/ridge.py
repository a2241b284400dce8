"""Solve for a linear class layer by ridge regression, with its strength chosen by cross-validation."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nin.data.dataset import Images
from nin.models.model import Model
from nin.tasks.metrics import wilson

_FOLDS = 10
_STRENGTHS = (0.03, 0.1, 0.3, 1.0, 3.0)  # times an image's mean squared distance from the centre
_LOGIT_GAP = 6.0  # between a class and the others, where the fit is perfect


class Examples(NamedTuple):
    features: Tensor
    targets: Tensor  # one-hot
    weights: Tensor  # a column

    def take(self, index: np.ndarray) -> "Examples":
        return Examples(*(tensor[index] for tensor in self))


class Solution(NamedTuple):
    matrix: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.matrix + self.bias


@torch.no_grad()
def solve_class_layer(model: Model, images: Images, balance: bool | None) -> str | None:
    """The model is its class layer alone, on images of one pixel. Returns the cross-validated accuracy, in words."""
    layer = model.network.class_layer
    assert isinstance(layer, nn.Conv2d) and layer.bias is not None
    pixels = torch.from_numpy(images.pixels(slice(None))).to(layer.weight.device)
    labels = torch.from_numpy(images.labels).long()
    weights = torch.bincount(labels)[labels].double() ** (-0.5 if balance else 0)
    examples = Examples(
        features=model.to(layer.weight.device).prepare(pixels).flatten(1).cpu().double(),
        targets=nn.functional.one_hot(labels, layer.out_channels).double(),
        weights=(weights / weights.mean())[:, None],
    )
    units = images.kin(images.part.folds)
    best, figure = _STRENGTHS.index(1), None
    if (groups := len(np.unique(units))) >= _FOLDS:
        answers = _held_out_answers(examples, _folds(units, images.labels))
        best = int(((answers - examples.targets).square() * examples.weights).sum((1, 2)).argmin())
        accuracy = (answers[best].argmax(1) == labels).double().mean().item()
        low, high = wilson(accuracy * groups, groups)
        figure = f"{accuracy:.2%} on the {len(images):,} training images (95% interval {low:.1%} to {high:.1%})"
    solution = _solutions(examples)[best]
    layer.weight.copy_(_LOGIT_GAP * solution.matrix.T[:, :, None, None])
    layer.bias.copy_(_LOGIT_GAP * solution.bias)
    return figure


def _folds(units: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Groups and copies stay whole, and are dealt out class by class."""
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    turn = np.argsort(np.argsort(labels[first], kind="stable"))
    return (turn % _FOLDS)[unit]


def _held_out_answers(examples: Examples, folds: np.ndarray) -> Tensor:
    """At each strength, each image's answer from the other folds."""
    answers = examples.targets.new_empty(len(_STRENGTHS), *examples.targets.shape)
    for fold in range(_FOLDS):
        held = folds == fold
        for own, solution in zip(answers, _solutions(examples.take(~held)), strict=True):
            own[held] = solution(examples.features[held])
    return answers


def _solutions(examples: Examples) -> list[Solution]:
    features, targets, weights = examples
    centre, shares = ((tensor * weights).sum(0) / weights.sum() for tensor in (features, targets))
    centred = features - centre
    scatter, products = centred.T @ (centred * weights), centred.T @ ((targets - shares) * weights)
    ridge = torch.eye(len(scatter)) * (scatter.trace() / weights.sum() + 1e-9)
    matrices = [torch.cholesky_solve(products, torch.linalg.cholesky(scatter + s * ridge)) for s in _STRENGTHS]
    return [Solution(matrix, shares - centre @ matrix) for matrix in matrices]
