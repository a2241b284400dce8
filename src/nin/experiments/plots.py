"""The experiments' figures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nin.data.dataset import Images
from nin.files import replacing
from nin.inference.classifier import Classifier


def _figure(title: str, rows: int, columns: int, size: tuple[float, float], **settings: Any) -> tuple[Figure, Any]:
    figure = Figure(size, layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns, squeeze=False, **settings)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=110)


def curves(
    path: Path, title: str, histories: dict[str, list[dict[str, float]]], published: dict[str, float | None]
) -> None:
    figure, ((train, test),) = _figure(title, 1, 2, (10, 4.8), sharey=True)
    for name, history in histories.items():
        epochs, marker = [row["epoch"] for row in history], "o" if len(history) < 30 else None
        for axes, key in ((train, "train_accuracy"), (test, "test_accuracy")):
            (line,) = axes.plot(epochs, [100 - 100 * row[key] for row in history], marker=marker, markersize=4)
        line.set_label(name)
        if published[name]:
            test.axhline(published[name], color=line.get_color(), linestyle=":")
    train.set(title="Training", xlabel="epoch", ylabel="error, %", ylim=(0, None))
    test.set(title="Test" + " (dotted: published)" * any(published.values()), xlabel="epoch")
    for axes in (train, test):
        axes.locator_params("x", integer=True, min_n_ticks=1)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    _save(figure, path)


def shifts(path: Path, title: str, pixels: Sequence[int], errors: dict[str, list[float]]) -> None:
    figure, ((axes,),) = _figure(title, 1, 1, (9, 4.5))
    for name, values in errors.items():
        axes.plot(pixels, values, "o-", label=name)
    axes.set(xlabel="shift, pixels", ylabel="test error, %", ylim=(0, None))
    axes.legend()
    _save(figure, path)


def regions(path: Path, title: str, models: dict[str, Classifier], points: Images) -> None:
    figure, (row,) = _figure(title, 1, len(models), (3.4 * len(models), 4))
    steps = np.arange(0, 256, 3, dtype=np.uint8)
    plane = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 1, 1, 2)
    x, y = points.pixels(slice(None))[:, 0, 0].T
    for axes, (name, model) in zip(row, models.items(), strict=True):
        inside = np.reshape([p.probabilities[model.classes[1]] for p in model.predict(plane)], (len(steps), -1))
        axes.imshow(inside, "Oranges", vmin=0, vmax=1.3, origin="lower", extent=(0, 255, 0, 255))
        axes.scatter(x, y, 2, np.where(points.labels, "black", "lightsteelblue"))
        axes.set(title=name, xticks=[], yticks=[])
    figure.supxlabel("Black points are in the class. Orange is its predicted probability.", fontsize=10)
    _save(figure, path)


def maps(path: Path, title: str, model: Classifier, images: Images) -> None:
    """A row for the first test image of each class, with the top 10% of its activations in every class's map."""
    labels, first = (values[:10] for values in np.unique(images.labels, return_index=True))
    figure, grid = _figure(title, len(labels), len(labels) + 1, (max(8, len(labels) + 1), len(labels) + 0.8))
    for row, truth, prediction in zip(grid, labels, model.predict(images.pixels(first)), strict=True):
        values = prediction.maps
        assert values is not None
        strongest = np.where(values > np.quantile(values, 0.9), values, values.min())
        row[0].imshow(prediction.image())
        for axes, label in zip(row[1:], labels, strict=True):
            axes.imshow(strongest[label], "gray", vmin=values.min(), vmax=values.max())
            for spine in axes.spines.values() if label == truth else ():
                spine.set(color="orange", linewidth=3)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    for axes, label in zip(grid[0, 1:], labels, strict=True):
        axes.set_title(model.classes[label], fontsize=9, parse_math=False)
    _save(figure, path)
