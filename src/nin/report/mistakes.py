"""The report's pictures of what the model got wrong."""

import base64
import io
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from nin.data.dataset import Images
from nin.errors import ImageError
from nin.inference.classifier import Classifier
from nin.inference.engine import Engine
from nin.inference.scoring import Evaluation
from nin.tasks.task import Task

MISTAKES, MISSES = 18, 60


class _Mistake(NamedTuple):
    image: int
    truth: str
    answer: str
    probability: float
    shown: str  # the class whose map is drawn


def galleries(engine: Engine, evaluation: Evaluation) -> list[dict[str, Any]]:
    kinds = {"Worst mistakes": _surest_mistakes(evaluation)}
    if engine.card.task.is_presence:
        kinds = _presence_mistakes(evaluation, engine.card.task)
    galleries = []
    for title, mistakes in kinds.items():
        drawn = list(islice(mistakes, MISSES if title == "Misses" else MISTAKES))
        galleries.append({"title": title, "mistakes": list(_pictured(engine, evaluation.images, drawn))})
    return galleries


def _surest_mistakes(evaluation: Evaluation, among: np.ndarray | bool = True) -> Iterator[_Mistake]:
    classes, labels = evaluation.dataset.classes, evaluation.images.labels
    wrong = np.flatnonzero((evaluation.predicted != labels) & among)
    for i in wrong[np.argsort(-evaluation.confidence[wrong], kind="stable")]:
        answer = classes[evaluation.predicted[i]]
        yield _Mistake(i, classes[labels[i]], answer, evaluation.confidence[i], answer)


def _presence_mistakes(evaluation: Evaluation, task: Task) -> dict[str, Iterator[_Mistake]]:
    labels, predicted = evaluation.images.labels, evaluation.predicted
    if task.is_multi_label:
        return {"Misses": _wrong_labels(evaluation, True), "False alarms": _wrong_labels(evaluation, False)}
    misses = _surest_mistakes(evaluation, predicted == task.background)
    kinds = {
        "Misses": (mistake._replace(shown=mistake.truth) for mistake in misses),
        "False alarms": _surest_mistakes(evaluation, labels == task.background),
    }
    if len(evaluation.classes) > 2:
        is_found = (labels != task.background) & (predicted != task.background)
        return {**kinds, "Found, but misnamed": _surest_mistakes(evaluation, is_found)}
    return dict(kinds)


def _wrong_labels(evaluation: Evaluation, present: bool) -> Iterator[_Mistake]:
    assert evaluation.probabilities is not None
    rows, columns = np.nonzero((evaluation.images.labels == present) & (evaluation.predicted != present))
    sure = np.abs(present - evaluation.probabilities[rows, columns])
    for k in np.argsort(-sure, kind="stable"):
        name = evaluation.dataset.classes[columns[k]]
        truth, answer = (name, f"no {name}") if present else (f"no {name}", name)
        yield _Mistake(rows[k], truth, answer, sure[k], name)


def _pictured(engine: Engine, images: Images, mistakes: list[_Mistake]) -> Iterator[dict[str, Any]]:
    stored = images.pixels(np.array([mistake.image for mistake in mistakes], int))
    for mistake, prediction in zip(mistakes, Classifier(engine).predict(list(stored)), strict=True):
        i = mistake.image
        try:  # the file is sharper than the stored image
            content = images.part.files[images.places[i]].read() if images.part.files else prediction.source
            prediction = replace(prediction, source=content, size=tuple(images.fact("size")[i].tolist()))
            pictures = [Image.fromarray(prediction.image(144))]
            if prediction.maps is not None:
                was_missed = mistake.shown != mistake.answer
                pictures.append(prediction.overlay(mistake.shown, 144, alone=was_missed))
        except ImageError:  # it has been moved or changed since
            pictures = []
        yield mistake._asdict() | {"name": images.name(i), "pictures": [inline(p, "JPEG") for p in pictures]}


def inline(picture: Image.Image, kind: str) -> str:
    picture.save(buffer := io.BytesIO(), kind, quality=88)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"
