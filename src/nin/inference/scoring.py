"""Accuracy and its companions, from a model's logits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from nin.console import log
from nin.data.dataset import Dataset, Images
from nin.tasks.metrics import Curve, wilson
from nin.tasks.task import Task

_BINS = 10
_WHICH = {
    "test": "test images",
    "val": "validation images",
    "new": "images that it was not trained on",
    "all": "images (all of them)",
    "train": "training images",
}


@dataclass(frozen=True)
class ClassScore:
    name: str
    count: int
    precision: float | None  # None where there was nothing to divide by
    recall: float | None
    f1: float | None
    # For what is present, and not for the background.
    average_precision: float | None = None
    auc: float | None = None
    threshold: float | None = None


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    count: int
    groups: int  # how many independent things they show: groups, or else pictures without their copies
    split: str  # "test", "val", "new", "all", or "train" if the model was trained on every one of the images
    trained_on: int  # how many of the images it was trained on
    interval: tuple[float, float]  # Wilson's, at 95%, with the groups as the sample
    balanced_accuracy: float  # the mean recall of the classes present
    loss: float
    calibration_error: float
    classes: list[ClassScore] = field(repr=False)
    confusions: list[tuple[str, str, int]] = field(repr=False)  # (true, predicted, count), the commonest first
    calibration: list[tuple[float, float, int]] = field(repr=False)  # (confidence, accuracy, count) by tenth
    # By image, and not in the JSON.
    dataset: Dataset = field(repr=False, compare=False)  # that they are a split of
    images: Images = field(repr=False, compare=False)
    predicted: np.ndarray = field(repr=False, compare=False)
    confidence: np.ndarray = field(repr=False, compare=False)
    # For what is present.
    auc: float | None = None  # of anything against the background, or the mean over the labels
    mean_average_precision: float | None = None
    misses: int | None = None  # images, or with several labels, labels
    false_alarms: int | None = None
    curve: Curve | None = field(default=None, repr=False, compare=False)  # over those same things
    probabilities: np.ndarray | None = field(default=None, repr=False, compare=False)

    @property
    def which(self) -> str:
        return _WHICH[self.split]

    def headline(self) -> str:
        what = "All labels right:" if self.images.is_multi_label else "Accuracy"
        line = f"{what} {self.accuracy:.2%} on {self.count:,} {self.which}"
        if self.groups < self.count:
            line += f" in {self.groups:,} groups" if self.groups > 1 else " in one group"
        if self.split == "train":
            return f"{line}. The model was trained on them, so this is not a test."
        return f"{line} (95% interval {self.interval[0]:.1%} to {self.interval[1]:.1%})"

    def findings(self) -> str | None:
        """For what is present."""
        if self.curve is None:
            return None
        present, absent = self.curve.found[-1], self.curve.false_alarms[-1]
        line = f"missed {self.misses:,} of {present:,}, with {self.false_alarms:,} false alarms in {absent:,}"
        if self.auc is None:
            return line.capitalize()
        return f"AUC {self.auc:.3f}, mean average precision {self.mean_average_precision:.1%}; {line}"

    def to_dict(self) -> dict[str, Any]:
        summary = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        return summary | {"classes": [vars(score) for score in self.classes]}


def score(
    logits: Iterable[np.ndarray], images: Images, split: str, dataset: Dataset, task: Task, trained_on: int = 0
) -> Evaluation:
    classes, labels, count = dataset.classes, images.labels, len(images)
    decisions, confidences, kept, loss = [], [], [], 0.0
    done = 0
    for batch in logits:
        probabilities = task.probabilities(batch)
        decisions.append(task.decide(probabilities))
        confidences.append(task.confidence(probabilities))
        loss += task.losses(batch, labels[done : done + len(batch)]).sum()
        done += len(batch)
        if task.is_presence:
            kept.append(probabilities)
    predicted, confidence = np.concatenate(decisions), np.concatenate(confidences)
    right = (predicted == labels).reshape(count, -1).all(1)
    scores = _class_scores(classes, labels, predicted)
    tenth = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    bins = [
        (float(confidence[m].mean()), float(right[m].mean()), int(m.sum())) for m in tenth == np.unique(tenth)[:, None]
    ]
    sizes = np.unique(images.kin(), return_counts=True)[1]
    independent = count**2 / int((sizes**2).sum())  # Kish's: the number of groups, or fewer if their sizes differ
    if 0 < trained_on < count:
        log.warning(
            f"The model was trained on {trained_on:,} of these {count:,} images, or on copies, which flatters it."
        )
    recalls = [s.recall for s in scores if s.recall is not None]
    evaluation = Evaluation(
        accuracy=float(right.mean()),
        count=count,
        groups=len(sizes),
        split="train" if trained_on == count else split,
        trained_on=trained_on,
        interval=wilson(independent * float(right.mean()), independent),
        balanced_accuracy=float(np.mean(recalls)) if recalls else float(right.mean()),
        loss=float(loss / count),
        calibration_error=sum(abs(sure - correct) * n for sure, correct, n in bins) / count,
        classes=scores,
        confusions=[] if task.is_multi_label else _confusions(classes, labels[~right], predicted[~right]),
        calibration=bins,
        dataset=dataset,
        images=images,
        predicted=predicted,
        confidence=confidence,
    )
    return _with_presence(evaluation, task, np.concatenate(kept)) if task.is_presence else evaluation


def _class_scores(classes: Sequence[str], labels: np.ndarray, predicted: np.ndarray) -> list[ClassScore]:
    if labels.ndim == 2:
        counts = [flags.sum(0) for flags in (labels, predicted, labels & predicted)]
    else:
        counts = [np.bincount(v, minlength=len(classes)) for v in (labels, predicted, labels[labels == predicted])]
    present, claimed, hits = (values.tolist() for values in counts)
    return [
        ClassScore(name, n, hit / m if m else None, hit / n if n else None, 2 * hit / (n + m) if n + m else None)
        for name, n, m, hit in zip(classes, present, claimed, hits, strict=True)
    ]


def _confusions(classes: Sequence[str], labels: np.ndarray, answers: np.ndarray) -> list[tuple[str, str, int]]:
    pairs, times = np.unique(np.column_stack([labels, answers]), axis=0, return_counts=True)
    return [(classes[pairs[i, 0]], classes[pairs[i, 1]], int(times[i])) for i in np.argsort(-times, kind="stable")]


def _with_presence(evaluation: Evaluation, task: Task, probabilities: np.ndarray) -> Evaluation:
    """The figures that need no threshold, and the errors at the operating point."""
    labels, predicted = evaluation.images.labels, evaluation.predicted
    scores = list(evaluation.classes)
    for i in set(range(len(scores))) - {task.background}:
        curve = Curve.of(probabilities[:, i], labels[:, i] if task.is_multi_label else labels == i)
        scores[i] = replace(
            scores[i], average_precision=curve.average_precision(), auc=curve.auc(), threshold=task.threshold(i)
        )
    if task.is_multi_label:
        present, flagged, curve = labels, predicted, Curve.of(probabilities.ravel(), labels.ravel())
        auc = _mean(s.auc for s in scores)
    else:
        present, flagged = labels != task.background, predicted != task.background
        curve = Curve.of(task.alarm(probabilities), present)
        auc = curve.auc()
    return replace(
        evaluation,
        classes=scores,
        auc=auc,
        mean_average_precision=_mean(s.average_precision for s in scores),
        misses=int((present & ~flagged).sum()),
        false_alarms=int((flagged & ~present).sum()),
        curve=curve,
        probabilities=probabilities,
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
