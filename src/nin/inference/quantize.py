"""Choose which layers of an exported model go to int8. Test images play no part in it."""

from bisect import bisect_left
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx

from nin.console import log
from nin.data.dataset import Images
from nin.errors import NinError
from nin.formats.int8 import Quantizer
from nin.formats.onnx import write_sealed
from nin.inference.onnx_engine import OnnxEngine
from nin.models.card import Card
from nin.tasks.task import Task

MOST_LOSS = 0.02  # of accuracy on the validation images
# A calibrated model whose leading margin moves by this much, as a root mean square of logits, loses at most about half
# a point. Training images show that as well as any, however sure the model is of them.
_MOST_NOISE = 0.3
_NOISE_PART = 0.05  # of the median margin, where that allows more
_LEAST_PART = 0.25  # of the weights in int8, for the file to be worth its name

_PIXELS = 256 * 128 * 128  # in all the images that are measured
_FEWEST_IMAGES, _MOST_IMAGES = 64, 512
_RANKING_PART = 8  # one in so many of them ranks the layers
_MOST_VALIDATION_IMAGES = 2000


def quantize(path: Path, training: Images, validation: Images | None) -> dict[str, int]:
    """Rewrite the file with its most sensitive layers in float32, as few as will do, and say how many those are."""
    exact = OnnxEngine(path)
    pixels = _sample(training, exact.card)
    quantizer = Quantizer(onnx.load(path), _batches(pixels, exact))
    layers = quantizer.layers
    if exact.card.architecture.stem or exact.card.preprocessing in ("local-contrast", "gcn-zca"):
        layers = layers[1:]  # whitening magnifies rounding

    def in_int8(chosen: Collection[str]) -> OnnxEngine:
        write_sealed(quantizer.quantized(chosen), path)
        return OnnxEngine(path)

    judge = _Judge(exact, pixels, validation)
    if not judge.is_close(in_int8(layers)):
        log.info("Some layers are too sensitive for int8. Finding which.")
        few = pixels[::_RANKING_PART]
        truth = _answers(exact, few)
        layers.sort(key=lambda layer: float(np.square(_answers(in_int8([layer]), few) - truth).mean()))
        counts, worthwhile = range(len(layers)), _LEAST_PART * quantizer.weights_in(layers)
        fewest = bisect_left(counts, worthwhile, key=lambda count: quantizer.weights_in(layers[:count]))
        too_many = bisect_left(counts, True, fewest, key=lambda count: not judge.is_close(in_int8(layers[:count])))
        layers = layers[: max(too_many - 1, fewest)]
        if not judge.is_safe(in_int8(layers)):
            raise NinError(
                f"With only the {len(layers)} least sensitive of its {len(quantizer.layers)} layers in int8, this "
                f"model loses over {100 * MOST_LOSS:g} points, so nothing was written. Export it without --int8."
            )
    return {"int8_layers": len(layers), "float_layers": len(quantizer.layers) - len(layers)}


class _Judge:
    """Compares an int8 file with the exact one."""

    def __init__(self, exact: OnnxEngine, pixels: np.ndarray, validation: Images | None) -> None:
        self._task, self._pixels, self._truth = exact.card.task, pixels, _logits(exact, pixels)
        self._validation = validation.sample(_MOST_VALIDATION_IMAGES) if validation else None
        self._accuracy_before = self._accuracy(exact)

    def is_close(self, engine: OnnxEngine) -> bool:
        """So close that the loss will be small on any images."""
        return self._keeps_margins(_logits(engine, self._pixels)) and self._keeps_accuracy(engine)

    def is_safe(self, engine: OnnxEngine) -> bool:
        """Close, or at least within the limit on the images at hand."""
        logits = _logits(engine, self._pixels)
        return (self._keeps_margins(logits) or self._keeps_answers(logits)) and self._keeps_accuracy(engine)

    def _keeps_margins(self, logits: np.ndarray) -> bool:
        before, after = (_margins(one, self._truth, self._task) for one in (self._truth, logits))
        allowed = max(_MOST_NOISE, _NOISE_PART * float(np.median(np.abs(before))))
        return np.sqrt(np.square(after - before).mean()) <= allowed

    def _keeps_answers(self, logits: np.ndarray) -> bool:
        before, after = (_decisions(one, self._task) for one in (self._truth, logits))
        return (before != after).any(1).mean() <= MOST_LOSS

    def _keeps_accuracy(self, engine: OnnxEngine) -> bool:
        return self._accuracy(engine) >= self._accuracy_before - MOST_LOSS

    def _accuracy(self, engine: OnnxEngine) -> float:
        if not (images := self._validation):
            return 0.0
        logits = np.concatenate([engine(pixels)[0] for pixels in images.batches(engine.batch_size)])
        return float((_decisions(logits, self._task) == images.labels.reshape(len(images), -1)).all(1).mean())


def _decisions(logits: np.ndarray, task: Task) -> np.ndarray:
    """A row for each image."""
    return task.decide(task.probabilities(logits)).reshape(len(logits), -1)


def _margins(logits: np.ndarray, truth: np.ndarray, task: Task) -> np.ndarray:
    """For each image, the logit of the decision that was closest in `truth`."""
    rows = np.arange(len(truth))
    if task.is_multi_label:
        return logits[rows, np.abs(truth).argmin(1)]
    second, first = truth.argsort(1)[:, -2:].T
    return logits[rows, first] - logits[rows, second]


def _logits(engine: OnnxEngine, pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([engine(batch)[0] for batch in _batches(pixels, engine)])


def _answers(engine: OnnxEngine, pixels: np.ndarray) -> np.ndarray:
    """The maps if there are any, since a few images then give many numbers."""
    outputs = [engine(batch) for batch in _batches(pixels, engine)]
    return np.concatenate([logits if maps is None else maps for logits, maps in outputs])


def _batches(pixels: np.ndarray, engine: OnnxEngine) -> list[np.ndarray]:
    return [pixels[start : start + engine.batch_size] for start in range(0, len(pixels), engine.batch_size)]


def _sample(images: Images, card: Card) -> np.ndarray:
    count = min(max(_PIXELS // card.architecture.pixels, _FEWEST_IMAGES), _MOST_IMAGES)
    return images.sample(count).pixels(slice(None))
