"""After the last step: calibrate, write the report, and save the model."""

import json
import logging
from pathlib import Path

import msgspec
import numpy as np
import torch

from nin import __version__
from nin.console import log
from nin.data.dataset import Dataset, Images
from nin.data.inspection import Inspection
from nin.formats import MODEL_FILE
from nin.formats.safetensors import save_model
from nin.inference.evaluation import logits_of
from nin.inference.scoring import Evaluation, score
from nin.inference.seen import fingerprints, sketches_of, write_sketches
from nin.inference.torch_engine import TorchEngine
from nin.models.card import Card
from nin.models.model import Model
from nin.tasks.calibration import fit_temperature, unsmoothing_temperature
from nin.tasks.thresholds import fit_thresholds
from nin.training.aim import aimed_grid
from nin.training.plan import Plan
from nin.training.run import REPORT, Row


def finish(
    model: Model,
    plan: Plan,
    dataset: Dataset,
    inspection: Inspection,
    history: list[Row],
    made: dict[str, str],
    source: Model | None,
    folder: Path | None,
    device: torch.device,
) -> tuple[Card, dict[str, np.ndarray]]:
    """Complete the model's card and its record of seen images, and return both. The model file is written last."""
    splits = dataset.splits
    model.seen = fingerprints(dataset)
    for name in ("train", "pixels"):
        if source and name in source.seen:
            model.seen[name] = np.union1d(model.seen.get(name, source.seen[name]), source.seen[name])
    facts = {"recipe": plan.recipe.name, "epochs": plan.epochs, "seed": plan.seed, "images": plan.images}
    if reading := msgspec.to_builtins(plan.reading.replace(first_release=False)):
        facts["reading"] = json.loads(json.dumps(reading))  # as it will come back from the file
    can_calibrate = plan.recipe.calibrate and not plan.card.task.is_presence  # dividing its maps would change its order
    calibrates = can_calibrate and "val" in splits
    model.card = model.card.replace(
        training=facts | {"dataset": dataset.name, "calibrated": calibrates, "nin": __version__}
    )

    spec = plan.card.architecture
    if spec.backbone and spec.has_maps and not spec.taps:
        model.card = model.card.replace(grid=aimed_grid(model, splits["train"], device))
    if can_calibrate and not calibrates:
        temperature = unsmoothing_temperature(plan.recipe.label_smoothing, len(model.card.classes))
        model.card = model.card.replace(temperature=temperature)

    evaluations: list[Evaluation] = []
    if images := splits.get("val"):
        logits = np.concatenate(list(logits_of(TorchEngine(model, device), images)))
        if calibrates:
            model.card = model.card.replace(temperature=fit_temperature(logits, images.labels))
        if (task := model.card.task).is_presence:
            task = fit_thresholds(task, task.probabilities(logits), images.labels, plan.recipe.recall)
            model.card = model.card.replace(task=task)
        evaluations.append(
            score([logits / model.card.temperature], images, "val", dataset, model.card.task, _copied(images, dataset))
        )
    has_a_reader = folder or log.isEnabledFor(logging.INFO)
    if (images := splits.get("test")) and has_a_reader:
        answers = logits_of(TorchEngine(model, device), images)
        evaluations.append(score(answers, images, "test", dataset, model.card.task, _copied(images, dataset)))
    for evaluation in evaluations:
        log.info(evaluation.headline())
        if findings := evaluation.findings():
            log.info(f"  {findings}")
    if folder:
        from nin.report.page import write_report

        write_report(folder / REPORT, TorchEngine(model, device), evaluations, inspection, history, made)
        write_sketches(folder, sketches_of(splits["train"]))
        save_model(model, folder / MODEL_FILE)
    return model.card, model.seen


def _copied(images: Images, dataset: Dataset) -> int:
    """How many of the images are copies of training images."""
    return int(np.isin(images.picture_numbers(), dataset.splits["train"].picture_numbers()).sum())
