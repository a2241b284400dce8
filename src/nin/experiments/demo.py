"""`nin demo`: the whole job on the Fashion-MNIST sample in the package."""

from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from nin.data.named import NAMED_SETS
from nin.data.sources import open_source
from nin.formats import ASSETS
from nin.inference import pictures
from nin.inference.scoring import Evaluation
from nin.training.train import train

SAMPLE = ASSETS / "fashion-mnist-sample.npz"
_EPOCHS = 3


def run_demo(out: Path | None, device: str | None = None, epochs: int = _EPOCHS) -> tuple[Evaluation, Path]:
    """Train, evaluate on the sample's test images, and draw `maps.png`. Returns the evaluation and the run's folder."""
    folder = out or next(path for n in count(1) if not (path := Path("nin-demo" + f"-{n}" * (n > 1))).exists())
    data = replace(open_source(SAMPLE), classes=NAMED_SETS["fashion-mnist"].classes, name="fashion-mnist")
    untested = replace(data, parts={"train": data.parts["train"]})  # or the test images would be scored twice
    model = train(untested, out=folder, epochs=epochs, device=device)
    evaluation = model.evaluate(data)

    examples = evaluation.images.pixels(np.unique(evaluation.images.labels, return_index=True)[1])
    Image.fromarray(examples[0, ..., 0]).save(folder / "example.png")
    predictions = model.predict(examples)
    pictures.grid(
        [
            [(Image.fromarray(p.image(112)), truth) for p, truth in zip(predictions, model.classes, strict=True)],
            [(p.overlay(side=112), f"{p.confidence:.0%}: {p.label}") for p in predictions],
        ]
    ).save(folder / "maps.png")
    return evaluation, folder
