"""The operating point, which is set on the validation images."""

import numpy as np

from nin.tasks.metrics import Curve
from nin.tasks.task import EVEN, Task

_FEWEST_TO_TUNE = 10  # images that have a label
_CLEAR_GAIN = 0.02  # in F1


def fit_thresholds(task: Task, probabilities: np.ndarray, labels: np.ndarray, recall: float | None) -> Task:
    """With `recall`, the highest thresholds that find that part. Otherwise even ones, or clearly better ones."""
    if task.background is not None:
        curve = Curve.of(task.alarm(probabilities), labels != task.background)
        threshold = _for_recall(curve, recall) if recall else EVEN
        return task.replace(thresholds=(threshold,) * probabilities.shape[1])
    curves = [Curve.of(scores, present) for scores, present in zip(probabilities.T, labels.T, strict=True)]
    return task.replace(thresholds=tuple(_for_recall(curve, recall) if recall else _for_f1(curve) for curve in curves))


def _for_recall(curve: Curve, recall: float) -> float:
    if not curve.found[-1]:
        return EVEN
    return _under(curve, int(np.searchsorted(curve.recall, recall - 1e-9)))


def _for_f1(curve: Curve) -> float:
    if curve.found[-1] < _FEWEST_TO_TUNE or not curve.has_both:
        return EVEN
    passing = int((curve.thresholds >= EVEN).sum())
    when_even = curve.f1[passing - 1] if passing else 0.0
    best = int(curve.f1.argmax())
    return _under(curve, best) if curve.f1[best] > when_even + _CLEAR_GAIN else EVEN


def _under(curve: Curve, point: int) -> float:
    """Half way to the next score, so that another runtime's rounding changes no answer."""
    below = curve.thresholds[point + 1] if point + 1 < len(curve.thresholds) else 0.0
    return float(min(1.0, (curve.thresholds[point] + below) / 2))
