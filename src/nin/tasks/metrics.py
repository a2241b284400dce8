"""Figures of merit."""

import math
from typing import NamedTuple

import numpy as np


def wilson(hits: float, count: float, z: float = 1.959964) -> tuple[float, float]:
    centre, spread = hits + z**2 / 2, z * math.sqrt(hits * (count - hits) / count + z**2 / 4)
    return max(0.0, (centre - spread) / (count + z**2)), min(1.0, (centre + spread) / (count + z**2))


class Curve(NamedTuple):
    """What each threshold would give, from the highest down. A score passes a threshold that it equals."""

    thresholds: np.ndarray
    found: np.ndarray
    false_alarms: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, present: np.ndarray) -> "Curve":
        order = np.argsort(-scores, kind="stable")
        ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # the last of each run of equal scores
        found = np.cumsum(present[order])[ends]
        return cls(scores[order][ends], found, ends + 1 - found)

    @property
    def has_both(self) -> bool:
        return bool(self.found[-1] and self.false_alarms[-1])

    @property
    def recall(self) -> np.ndarray:
        return self.found / self.found[-1]

    @property
    def precision(self) -> np.ndarray:
        return self.found / (self.found + self.false_alarms)

    @property
    def false_alarm_rate(self) -> np.ndarray:
        return self.false_alarms / self.false_alarms[-1]

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.found / (self.found + self.false_alarms + self.found[-1])

    def auc(self) -> float | None:
        if not self.has_both:
            return None
        return float(np.trapezoid(np.append(0, self.recall), np.append(0, self.false_alarm_rate)))

    def average_precision(self) -> float | None:
        return float(np.diff(self.recall, prepend=0) @ self.precision) if self.found[-1] else None
