"""What to try next, where a run's figures say so clearly."""

import os
import shlex
from pathlib import Path
from typing import Any

from nin.training.plan import Plan
from nin.training.run import Row

_FEW_IMAGES_A_CLASS = 500
_GOOD_ACCURACY = 0.9


def advice(plan: Plan, history: list[Row], data: Any, folder: Path | None) -> str | None:
    """With few images and a poor figure, a network that started from nothing will gain much from a backbone."""
    spec, card = plan.card.architecture, plan.card
    is_from_scratch = not (spec.backbone or plan.init or plan.teacher)
    has_few_images = plan.images < _FEW_IMAGES_A_CLASS * spec.classes
    is_poor = history[-1].get("val_accuracy", 1) < _GOOD_ACCURACY
    if not (is_from_scratch and has_few_images and is_poor and spec.channels in (1, 3)):
        return None
    opening = "With so few images, a pretrained network is likely to do better. This downloads one (88 MB):"
    if folder is None or not isinstance(data, (str, os.PathLike)):
        return f'{opening} backbone="auto"'
    command = ["nin", "train", os.fspath(data), *plan.reading.arguments(), "--backbone", "auto"]
    if card.task.background is not None:
        command.append(f"--background={card.classes[card.task.background]}")
    return f"{opening} {shlex.join([*command, '--out', f'{folder.resolve()}-pretrained'])}"
