"""Choose which layers of an exported model go to int8. Test images play no part in it."""

from bisect import bisect_left
from collections.abc import Callable, Collection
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

    is_close = _judge(exact, pixels, validation)
    if not is_close(in_int8(layers)):
        log.info("Some layers are too sensitive for int8. Finding which.")
        few = pixels[::_RANKING_PART]
        truth = _answers(exact, few)
        layers.sort(key=lambda layer: float(np.square(_answers(in_int8([layer]), few) - truth).mean()))
        too_many = bisect_left(range(len(layers)), True, 1, key=lambda count: not is_close(in_int8(layers[:count])))
        layers = layers[: too_many - 1]
        if quantizer.weights_in(layers) < _LEAST_PART * quantizer.weights_in(quantizer.layers):
            raise NinError(
                f"Only {len(layers)} of this model's {len(quantizer.layers)} layers can go to int8 without changing "
                "its answers, so nothing was written. Export it without --int8."
            )
        in_int8(layers)
    return {"int8_layers": len(layers), "float_layers": len(quantizer.layers) - len(layers)}


def _judge(exact: OnnxEngine, pixels: np.ndarray, validation: Images | None) -> Callable[[OnnxEngine], bool]:
    task, truth = exact.card.task, _logits(exact, pixels)
    margins = _margins(truth, truth, task)
    allowed = max(_MOST_NOISE, _NOISE_PART * float(np.median(np.abs(margins))))
    if validation:
        validation = _spread(validation, _MOST_VALIDATION_IMAGES)
    least_accuracy = _accuracy(exact, validation) - MOST_LOSS if validation else 0

    def is_close(engine: OnnxEngine) -> bool:
        noise = np.sqrt(np.square(_margins(_logits(engine, pixels), truth, task) - margins).mean())
        return noise <= allowed and (not validation or _accuracy(engine, validation) >= least_accuracy)

    return is_close


def _margins(logits: np.ndarray, truth: np.ndarray, task: Task) -> np.ndarray:
    """For each image, the logit of the decision that was closest in `truth`."""
    rows = np.arange(len(truth))
    if task.is_multi_label:
        return logits[rows, np.abs(truth).argmin(1)]
    second, first = truth.argsort(1)[:, -2:].T
    return logits[rows, first] - logits[rows, second]


def _accuracy(engine: OnnxEngine, images: Images) -> float:
    task = engine.card.task
    logits = np.concatenate([engine(pixels)[0] for pixels in images.batches(engine.batch_size)])
    right = task.decide(task.probabilities(logits)) == images.labels
    return float(right.reshape(len(images), -1).all(1).mean())


def _logits(engine: OnnxEngine, pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([engine(batch)[0] for batch in _batches(pixels, engine)])


def _answers(engine: OnnxEngine, pixels: np.ndarray) -> np.ndarray:
    """The maps if there are any, since a few images then give many numbers."""
    outputs = [engine(batch) for batch in _batches(pixels, engine)]
    return np.concatenate([logits if maps is None else maps for logits, maps in outputs])


def _batches(pixels: np.ndarray, engine: OnnxEngine) -> list[np.ndarray]:
    return [pixels[start : start + engine.batch_size] for start in range(0, len(pixels), engine.batch_size)]


def _sample(images: Images, card: Card) -> np.ndarray:
    height, width = card.architecture.size
    count = min(max(_PIXELS // (height * width), _FEWEST_IMAGES), _MOST_IMAGES)
    return _spread(images, count).pixels(slice(None))


def _spread(images: Images, count: int) -> Images:
    """A key is a hash, so the first by key are a fair sample."""
    return images.take(np.argsort(images.fact("key"))[:count])
