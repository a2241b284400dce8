"""Run an experiment's arms. Each is an ordinary run, so it resumes, and experiments that share an arm train it once."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from nin.console import log
from nin.data.dataset import Images
from nin.data.listing import Listing, Part, Stack
from nin.data.sources import open_source
from nin.errors import InputError, LearningError, TrainingError, unknown
from nin.experiments import plots
from nin.experiments.table import EXPERIMENTS, Arm, Experiment
from nin.inference.classifier import Classifier
from nin.inference.evaluation import held_out
from nin.inference.seen import read_sketches
from nin.training.run import METRICS
from nin.training.train import train

SHIFTS = (2, 4, 8)  # pixels


@dataclass(frozen=True)
class Row:
    arm: str
    length: str
    errors: dict[str, float]  # %, by what was tested; empty if the arm failed
    published: float | None


@dataclass(frozen=True)
class Result:
    title: str
    scale: float
    rows: list[Row]
    notes: list[str]
    plot: Path


def reproduce(
    name: str,
    data: str | None = None,
    scale: float = 1.0,
    out: Path = Path("runs/reproduce"),
    seed: int = 0,
    device: str | None = None,
) -> Result:
    if name not in EXPERIMENTS:
        raise unknown("experiment", name, EXPERIMENTS)
    if not 0 < scale <= 1:
        raise InputError(f"--scale is a part of the full length, over 0 and up to 1, not {scale:g}.")
    experiment = EXPERIMENTS[name]
    listing = open_source(ring() if experiment.data == "ring" else data or experiment.data)
    if not {"train", "test"} <= set(listing.parts):
        raise InputError(
            f"An experiment needs a training and a test split, and {data} has only {', '.join(listing.parts)}."
        )
    notes = [f"Shortened: every arm ran {scale:g} of its length, and the published figures are for all of it."] * (
        scale < 1
    )
    if experiment.data not in ("ring", listing.name):
        notes.append(f"The data is not {experiment.data}, which the experiment was made for.")

    rows, models, curves = [], {}, {}
    for arm in experiment.arms:
        assert arm.recipe.epochs is not None
        epochs, part = passes(arm.recipe.epochs * scale)
        ran = f"{epochs * part:.3g} of {arm.recipe.epochs} epochs"
        log.info(f"== {arm.name}: {ran}")
        folder = out / "arms" / _folder_name(arm, listing, epochs * part, seed)
        recipe = arm.recipe.replace(show_test=True)
        try:
            model = train(
                _part_of(listing, part),
                out=folder,
                recipe=recipe,
                arch=arm.arch,
                epochs=epochs,
                seed=seed,
                device=device,
                resume=True,
            )
        except LearningError as error:
            notes.append(f"{arm.name}: {error.cause} Try another --seed{', or a larger --scale' * (scale < 1)}.")
            log.warning(notes[-1])
            rows.append(Row(arm.name, ran, {}, arm.published))
            continue
        models[arm.name] = model
        curves[arm.name] = [json.loads(line) for line in (folder / METRICS).read_text().splitlines()]
        errors = {"Test error": 100 * (1 - curves[arm.name][-1]["test_accuracy"])}
        if experiment.plot == "shifts":
            errors |= {f"Shifted {n}": _shifted_error(model, _test_images(model, listing), n) for n in SHIFTS}
        rows.append(Row(arm.name, ran, errors, arm.published))
    if not models:
        raise TrainingError(f"No arm finished. {notes[-1]}")
    title = experiment.title + f" (at {scale:g} of full length)" * (scale < 1)
    _plot(experiment, title, out / f"{name}.png", listing, rows, models, curves)
    return Result(title, scale, rows, notes, out / f"{name}.png")


def passes(length: float) -> tuple[int, float]:
    """How many epochs, over what part of the images, come within 5% of `length` whole ones."""
    if abs(round(length) - length) <= 0.05 * length:
        return round(length), 1.0
    return math.ceil(length), length / math.ceil(length)


def _plot(
    experiment: Experiment,
    title: str,
    path: Path,
    listing: Listing,
    rows: list[Row],
    models: dict[str, Classifier],
    curves: dict,
) -> None:
    first = next(iter(models.values()))
    if experiment.plot == "curves":
        plots.curves(path, title, curves, {row.arm: row.published for row in rows})
    elif experiment.plot == "shifts":
        plots.shifts(path, title, (0, *SHIFTS), {row.arm: list(row.errors.values()) for row in rows if row.errors})
    elif experiment.plot == "regions":
        plots.regions(path, title, models, _test_images(first, listing))
    else:
        plots.maps(path, title, first, _test_images(first, listing))


def ring() -> dict[str, np.ndarray]:
    """Points in a square, as images of one pixel with two channels. Neither the ring nor the rest is convex."""
    points = np.random.default_rng(0).integers(256, size=(6000, 1, 1, 2), dtype=np.uint8)
    inside = (np.abs(np.linalg.norm(points[:, 0, 0] - 127.5, axis=1) - 88) < 29).astype(int)
    return {"x_train": points[:4000], "y_train": inside[:4000], "x_test": points[4000:], "y_test": inside[4000:]}


def _folder_name(arm: Arm, listing: Listing, epochs: float, seed: int) -> str:
    key = xxhash.xxh3_64_hexdigest(msgspec.json.encode([arm.recipe, arm.arch, ascii(listing.origin), epochs, seed]))
    return f"{arm.arch.name if arm.arch else arm.recipe.arch}-{arm.recipe.name}-{key[:8]}"


def _part_of(listing: Listing, fraction: float) -> Listing:
    """That part of the training images, with some of every class."""
    if fraction == 1:
        return listing
    part = listing.parts["train"]
    keep = np.random.default_rng(0).random(len(part.labels)) < fraction
    keep[np.unique(part.labels, return_index=True)[1]] = True
    stacks, done = [], 0
    for stack in part.stacks:
        stacks.append(
            Stack.of(np.concatenate([chunk[keep[done : (done := done + len(chunk))]] for chunk in stack.chunks()]))
        )
    files = [file for file, kept in zip(part.files, keep, strict=False) if kept]
    groups = [group for group, kept in zip(part.groups, keep, strict=False) if kept]
    return replace(listing, parts=listing.parts | {"train": Part(part.labels[keep], files, stacks, groups)})


def _test_images(model: Classifier, listing: Listing) -> Images:
    return held_out(model.engine, listing, read_sketches()).dataset.splits["test"]


def _shifted_error(model: Classifier, images: Images, pixels: int) -> float:
    """Each image moves right, left, down or up in turn, and its edge is repeated into the gap."""
    height, width = model.card.architecture.size
    padded = np.pad(images.pixels(slice(None)), [(0, 0), (pixels, pixels), (pixels, pixels), (0, 0)], "edge")
    corners = np.resize([(1, 0), (1, 2), (0, 1), (2, 1)], (len(images), 2)) * pixels
    moved = [image[y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)]
    return 100 * float(np.mean([p.logits.argmax() for p in model.predict(moved)] != images.labels))
