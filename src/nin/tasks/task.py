"""The question that a model answers, and how its logits become that answer."""

from typing import Literal

import numpy as np

from nin.records import Record


class Task(Record, frozen=True, kw_only=True):
    kind: Literal["one"] = "one"

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(logits))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(-1)

    def losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return -log_softmax(logits)[np.arange(len(logits)), labels]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
