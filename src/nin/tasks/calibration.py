"""Temperature scaling."""

import numpy as np

from nin.tasks.task import log_softmax

_LIMIT = 20.0  # the temperature stays within this factor of 1
_SURE = 0.99


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of the logits that fits the labels best.

    As in Platt's scaling, a label of `n` is trusted only to `(n + 1) / (n + 2)`. Otherwise a small validation split
    without a mistake would drive every probability to 0 or 1.
    """
    count, classes = logits.shape
    true = logits[np.arange(count), labels].astype(np.float64)
    doubt = 1 / (count + 2)
    target = np.mean((1 - doubt) * true + doubt * (logits.sum(1) - true) / (classes - 1))
    low, high = -np.log(_LIMIT), np.log(_LIMIT)
    for _ in range(24):  # the loss is convex in 1 / temperature, so bisect its slope
        middle = (low + high) / 2
        expected = (np.exp(log_softmax(logits * np.exp(middle))) * logits).sum(1).mean()
        low, high = (low, middle) if expected > target else (middle, high)
    return float(np.exp(-(low + high) / 2))


def unsmoothing_temperature(smoothing: float, classes: int) -> float:
    """With nothing held out: the divisor that takes the surest answer that label smoothing allows to near certainty."""
    if smoothing == 0:
        return 1.0
    wrong = smoothing / classes
    trained_gap = np.log((1 - smoothing + wrong) / wrong)
    sure_gap = np.log(_SURE / (1 - _SURE) * (classes - 1))
    return float(np.clip(trained_gap / sure_gap, 1 / _LIMIT, 1))
