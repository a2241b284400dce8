"""The commands that answer for images: `predict` and `explain`."""

import csv
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import nin
from nin.cli.options import Device, Images, Json, Model, option
from nin.cli.outputs import check_output
from nin.cli.printing import print_json, spreadsheet_text
from nin.console import plain
from nin.errors import InputError, some, unknown

if TYPE_CHECKING:
    from nin import Classifier, Failure, Prediction

_CSV_START = "path,label,probability,"
_OVERLAY_SIDES = (256, 2048)  # an overlay has the image's own size, within these


def predict(
    model: Model,
    paths: Images,
    json: Json = False,
    csv_file: Annotated[Path | None, option("Write a CSV file, and no table.", "--csv", metavar="FILE")] = None,
    top: Annotated[int, option("Show this many classes for each image.", "--top", "--top-k", "-k", min=1)] = 1,
    threshold: Annotated[float, option('Answer "unsure" under this probability.', min=0, max=1)] = 0.0,
    device: Device = None,
) -> None:
    """Classify images. With --json, a line for each."""
    from nin.files import replacing

    if csv_file:
        check_output(csv_file, model, paths, _holds_predictions)
    _require(paths)
    classifier = nin.load(model, device)
    top, width = min(top, len(classifier.classes)), min(24, max(6, *map(len, classifier.classes)))
    failed = False
    with ExitStack() as stack:
        if csv_file:  # the byte-order mark makes Excel read it as UTF-8
            file = stack.enter_context(
                stack.enter_context(replacing(csv_file)).open("w", newline="", encoding="utf-8-sig")
            )
            rows = csv.writer(file)
            ranks = [f"{column}_{i}" for i in range(2, top + 1) for column in ("label", "probability")]
            rows.writerow(["path", "label", "probability", *ranks, "error"])
        for result in _results(classifier, paths, json, threshold=threshold):
            if isinstance(result, nin.Failure):
                failed = True
                if csv_file:
                    rows.writerow([spreadsheet_text(result.path), *[""] * (2 * top), result.error])
                continue
            best = result.top(top)
            shown = [(result.label, result.confidence), *_runners_up(result, top - 1)]
            if csv_file:
                cells = [cell for name, p in shown for cell in (spreadsheet_text(name), f"{p:.6f}")]
                rows.writerow([spreadsheet_text(str(result.path)), *cells, ""])
            if json:
                print_json(_fields(result) | {"top": best, "probabilities": result.probabilities})
            elif not csv_file:
                print(*(f"{plain(name or '-'):{width}} {p:6.1%}" for name, p in shown), plain(result.path), sep="  ")
    raise typer.Exit(failed)


def explain(
    model: Model,
    paths: Images,
    out: Annotated[Path, option("The folder for the pictures.", metavar="DIR")],
    json: Json = False,
    label: Annotated[str | None, option("Show this class, not the likeliest.", "--class", metavar="NAME")] = None,
    top: Annotated[int, option("Classes on the sheet: 5 by default.", "--top", "--top-k", "-k", min=1, max=50)] = 5,
    full_size: Annotated[
        bool, option("Do not resize: find where in a large image a class occurs.", "--full-size")
    ] = False,
    device: Device = None,
) -> None:
    """Draw where the model looked: an overlay and a sheet of the top classes for each image."""
    from nin.inference.maps import require_grid

    _require(paths)
    classifier = nin.load(model, device)
    require_grid(classifier.engine)
    if label is not None and label not in classifier.classes:
        raise unknown("class", label, classifier.classes)
    if inside := [path for path in paths if path.is_dir() and out.resolve().is_relative_to(path.resolve())]:
        raise InputError(f"--out is inside {inside[0]}, so the pictures would mix with your images. Choose another.")
    out.mkdir(parents=True, exist_ok=True)
    failed, copies = False, dict[str, int]()
    for result in _results(classifier, paths, json, full_size=full_size):
        if isinstance(result, nin.Failure):
            failed = True
            continue
        overlay, sheet = _free_names(out, Path(str(result.path)).stem[:60], copies)
        side = min(max(_OVERLAY_SIDES[0], *result.size), _OVERLAY_SIDES[1])
        result.overlay(label, side).save(overlay, compress_level=1)
        result.sheet(top).save(sheet, compress_level=1)
        peak, box = result.locate(label)
        shown = result.shown if label is None else label
        if json:
            print_json(
                _fields(result)
                | {"class": shown, "peak": peak, "box": box, "overlay": str(overlay), "sheet": str(sheet)}
            )
        else:
            where = f"peak at {peak}, box {box}" if box else f"absent, and likeliest at {peak}"
            print(plain(f"{result.path}: {shown} {result.probabilities[shown]:.1%}, {where} -> {overlay}"))
    raise typer.Exit(failed)


def _holds_predictions(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(_CSV_START)) == _CSV_START


def _require(paths: list[Path]) -> None:
    if not any(path.exists() for path in paths):
        raise InputError(f"No such file or folder: {some(paths)}.")


def _results(
    classifier: "Classifier", paths: list[Path], json: bool, **settings: Any
) -> Iterator["Prediction | Failure"]:
    """The stream, with failures reported on the way."""
    result = None
    for result in classifier.stream(paths, **settings):
        if isinstance(result, nin.Failure):
            print(plain(f"error: {result.path}: {result.error}"), file=sys.stderr)
            if json:
                print_json(vars(result))
        yield result
    if result is None:
        raise InputError(f"There are no images in {some(paths)}.")


def _runners_up(prediction: "Prediction", count: int) -> list[tuple[str, float]]:
    """With several labels the answer is no single class, so all of them follow it."""
    if prediction.card.task.is_multi_label:
        return prediction.top(count)
    return [entry for entry in prediction.top(count + 1) if entry[0] != prediction.best][:count]


def _fields(prediction: "Prediction") -> dict[str, Any]:
    fields: dict[str, Any] = {"path": prediction.path, "label": prediction.label}
    if prediction.card.task.is_presence:
        fields["labels"] = prediction.labels
    return fields | {"confidence": prediction.confidence, "unsure": prediction.unsure}


def _free_names(folder: Path, stem: str, copies: dict[str, int]) -> tuple[Path, Path]:
    """Nothing is overwritten: a second `a.jpg` gets `a-2.overlay.png`."""
    while True:
        n = copies[stem] = copies.get(stem, 0) + 1
        overlay, sheet = (folder / f"{stem}{f'-{n}' * (n > 1)}.{kind}.png" for kind in ("overlay", "sheet"))
        if not overlay.exists() and not sheet.exists():
            return overlay, sheet
