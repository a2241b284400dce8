"""`report.html`: one self-contained page about a model and its evaluation."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from nin.data.inspection import Inspection, inspect_dataset
from nin.files import write_whole
from nin.inference.classifier import Classifier
from nin.inference.engine import Engine
from nin.inference.scoring import Evaluation
from nin.report import charts
from nin.report.mistakes import galleries, inline

_CURVE_POINTS = 400
MATRIX_CLASSES = 24  # with more, the confusion matrix is a picture and not a table
LIST_ROWS = 200
_MATRIX_PIXELS = 250  # the page shows each as two


def report_on(model: Classifier, evaluation: Evaluation, path: str | os.PathLike) -> None:
    """Write the page for what `model.evaluate` returned."""
    made = {"Input": "whole images at {}x{}".format(*model.card.architecture.size)}
    facts = model.card.training | {"reading": shlex.join(model.card.reading.arguments()) or None}
    made |= {name.capitalize(): str(value) for name, value in facts.items() if value is not None}
    write_report(Path(path), model.engine, [evaluation], inspect_dataset(evaluation.dataset), model.history, made)


def write_report(
    path: Path,
    engine: Engine,
    evaluations: Sequence[Evaluation],
    inspection: Inspection,
    history: Sequence[dict[str, float]],
    made: dict[str, str],
) -> None:
    """The page goes into detail on the first of `evaluations`, and gives the others' accuracy beside it."""
    evaluation = evaluations[0] if evaluations else None
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nin.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = lambda value: "\N{EN DASH}" if value is None else f"{value:.1%}"
    environment.filters["number"] = "{:,}".format
    context: dict[str, Any] = {"card": engine.card, "data": inspection, "made": made, "rows": LIST_ROWS, "box": charts}
    context |= {"evaluation": evaluation, "others": evaluations[1:], "curves": _curves(history), "history": history}
    if evaluation:
        bins = [(sure, right) for sure, right, _ in evaluation.calibration]
        lines: dict[str, charts.Points] = {"model": bins, "ideal": [(0, 0), (1, 1)]}
        if not evaluation.images.is_multi_label:
            context |= _matrix(evaluation)
        context |= {
            "scores": sorted(evaluation.classes, key=lambda s: (not s.count, s.f1 or 0)),
            "calibration": charts.chart("Accuracy by confidence", "confidence", lines, ".0%", ".0%"),
            "galleries": galleries(engine, evaluation),
            "tradeoffs": _tradeoffs(evaluation),
        }
    write_whole(path, environment.get_template("page.html").render(context).encode(errors="backslashreplace"))


def _curves(history: Sequence[dict[str, float]]) -> list[charts.Chart]:
    def lines(metric: str) -> dict[str, charts.Points]:
        keys = {split: f"{split}_{metric}" for split in ("train", "val", "test")}
        return {split: [(row["epoch"], row[key]) for row in history if key in row] for split, key in keys.items()}

    if not history:
        return []
    return [
        charts.chart("Accuracy", "epoch", lines("accuracy"), "g", ".0%"),
        charts.chart("Loss", "epoch", lines("loss")),
    ]


def _matrix(evaluation: Evaluation) -> dict[str, Any]:
    """Counts, a row for each true class. With very many classes, neighbours share a row."""
    classes = len(evaluation.classes)
    side = min(classes, _MATRIX_PIXELS)
    counts = np.zeros((side, side), int)
    np.add.at(counts, (evaluation.images.labels * side // classes, evaluation.predicted * side // classes), 1)
    if classes <= MATRIX_CLASSES:
        return {"matrix": counts.tolist()}
    strength = np.sqrt(counts / counts.sum(1, keepdims=True).clip(min=1))[..., None]
    ink = np.where(np.eye(side, dtype=bool)[..., None], (37, 99, 235), (200, 30, 30))
    return {"matrix_picture": inline(Image.fromarray((255 + (ink - 255) * strength).astype(np.uint8)), "PNG")}


def _tradeoffs(evaluation: Evaluation) -> list[charts.Chart]:
    """The ROC and precision-recall curves, with the operating point on each."""
    curve = evaluation.curve
    if curve is None or not curve.has_both:
        return []
    assert evaluation.misses is not None and evaluation.false_alarms is not None
    found, alarms = curve.found[-1] - evaluation.misses, evaluation.false_alarms
    recall, precision = found / curve.found[-1], found / (found + alarms) if found else 1.0
    drawn = np.unique(np.linspace(0, len(curve.found) - 1, _CURVE_POINTS).round().astype(int))
    roc: dict[str, charts.Points] = {
        "model": [(0, 0), *zip(curve.false_alarm_rate[drawn], curve.recall[drawn], strict=True)],
        "chance": [(0, 0), (1, 1)],
        "threshold": [(alarms / curve.false_alarms[-1], recall)],
    }
    precise: dict[str, charts.Points] = {
        "model": list(zip(curve.recall[drawn], curve.precision[drawn], strict=True)),
        "chance": [(0, curve.precision[-1]), (1, curve.precision[-1])],
        "threshold": [(recall, precision)],
    }
    return [
        charts.chart("Recall (ROC)", "false alarms", roc, ".0%", ".0%"),
        charts.chart("Precision", "recall", precise, ".0%", ".0%"),
    ]
