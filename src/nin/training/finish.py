"""After the last step: calibrate, write the report, and save the model."""

from pathlib import Path

import numpy as np
import torch

from nin import __version__
from nin.console import log
from nin.data.dataset import Dataset
from nin.data.inspection import Inspection
from nin.formats import MODEL_FILE
from nin.formats.safetensors import save_model
from nin.inference.calibration import fit_temperature, unsmoothing_temperature
from nin.inference.evaluation import Evaluation, logits_of, score
from nin.inference.torch_engine import TorchEngine
from nin.models.card import Card
from nin.models.model import Model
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
    model.seen = {split: np.unique(splits[split].fact("key")) for split in ("train", "val") if split in splits}
    if source and "train" in source.seen:
        model.seen["train"] = np.union1d(model.seen["train"], source.seen["train"])
    facts = {"recipe": plan.recipe.name, "epochs": plan.epochs, "seed": plan.seed, "images": plan.images}
    calibrates = plan.recipe.calibrate and "val" in splits
    model.card = model.card.replace(
        training=facts | {"dataset": dataset.name, "calibrated": calibrates, "nin": __version__}
    )

    if plan.recipe.calibrate and not calibrates:
        temperature = unsmoothing_temperature(plan.recipe.label_smoothing, len(model.card.classes))
        model.card = model.card.replace(temperature=temperature)

    evaluation: Evaluation | None = None
    if split := "val" if "val" in splits else "test" if "test" in splits and folder else None:
        images = splits[split]
        logits = np.concatenate(list(logits_of(TorchEngine(model, device), images)))
        if calibrates:
            model.card = model.card.replace(temperature=fit_temperature(logits, images.labels))
        evaluation = score([logits / model.card.temperature], images, split, model.card.classes, model.seen)
        log.info(evaluation.headline())
    if folder:
        from nin.report.page import write_report

        write_report(folder / REPORT, TorchEngine(model, device), evaluation, inspection, history, made)
        save_model(model, folder / MODEL_FILE)
    return model.card, model.seen
