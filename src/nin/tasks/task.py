"""The question that a model answers, and how its logits become that answer."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from nin.records import Record

EVEN = 0.5


class Task(Record, frozen=True, kw_only=True):
    """One of the classes; or what is present, be that one thing against a background, or any number of labels."""

    kind: Literal["one", "background", "labels"] = "one"
    background: Annotated[int, Meta(ge=0)] | None = None  # the class that means that nothing is present
    thresholds: tuple[Annotated[float, Meta(ge=0, le=1)], ...] = ()  # by class, for what is present; EVEN if not given

    def __post_init__(self) -> None:
        if (self.kind == "background") != (self.background is not None):
            raise ValueError("a background class goes with the kind of that name, and with no other")

    @property
    def is_presence(self) -> bool:
        return self.kind != "one"

    @property
    def is_multi_label(self) -> bool:
        return self.kind == "labels"

    def threshold(self, label: int) -> float:
        return self.thresholds[label] if self.thresholds else EVEN

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        if self.is_multi_label:
            return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        return np.exp(log_softmax(logits))

    def alarm(self, probabilities: np.ndarray) -> np.ndarray:
        """Against a background: the probability that anything is present. The threshold is on this."""
        assert self.background is not None
        return np.delete(probabilities, self.background, -1).sum(-1)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """A class for each image, or with several labels, a flag for each."""
        if self.is_multi_label:
            return probabilities >= np.array(self.thresholds or EVEN)
        if self.background is None:
            return probabilities.argmax(-1)
        others = probabilities.copy()
        others[..., self.background] = -1
        is_present = self.alarm(probabilities) >= self.threshold(self.background)
        return np.where(is_present, others.argmax(-1), self.background)

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """The probability of what `decide` answers. With several labels, that of the least sure answer."""
        decision = self.decide(probabilities)
        if self.is_multi_label:
            return np.where(decision, probabilities, 1 - probabilities).min(-1)
        return np.take_along_axis(probabilities, decision[..., None], -1)[..., 0]

    def losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if self.is_multi_label:
            return np.logaddexp(0, np.where(labels, -logits, logits).astype(np.float64)).sum(1)
        return -log_softmax(logits)[np.arange(len(logits)), labels]

    def describe(self, classes: Sequence[str]) -> str:
        if self.background is not None:
            return f"what is present, with {classes[self.background]} as the background"
        return "what is present, of any number of labels" if self.is_multi_label else "one of the classes"


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def pooled(maps: np.ndarray, task: Task) -> np.ndarray:
    """The logits that the network's head makes of these maps."""
    if not task.is_presence:
        return np.add.reduce(maps, (-2, -1)) / (maps.shape[-2] * maps.shape[-1])
    highest = maps.max((-2, -1))
    return highest + np.log(np.exp(maps - highest[..., None, None]).mean((-2, -1)))
