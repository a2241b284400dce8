"""Whether one file was made from another. Where the steps can be repeated, as resizing and JPEG can, they are."""

import io
from enum import Enum
from typing import NamedTuple

import numpy as np
from PIL import Image, JpegImagePlugin

from nin.data.images.decode import LOSSLESS, OTHER_CODEC, decode, measure
from nin.data.images.tones import Tones

_FILTERS = [Image.Resampling[name] for name in ("BICUBIC", "BILINEAR", "LANCZOS", "BOX", "NEAREST")]
_MOST_PIXELS = 1_500_000  # a larger pair is compared at a smaller size
_PATCH = 4  # pixels a side. Codecs add fine noise, which a patch's mean cancels; another picture differs in its means
_DETAILED = 48  # pixels on the shorter side, from which different pictures differ by more than a codec's noise

# In levels of 255. The limits lie between what JPEG and WebP do at quality 60, and the likest two of MNIST's digits.
_ROUNDING = 0.6
_USUAL_CHANGE, _LARGEST_CHANGE, _LARGEST_COLOUR_CHANGE = 2.0, 12, 40
_CHANGE_TO_CONTRAST = 0.9  # two unrelated textures give 1.4


class Verdict(Enum):
    DIFFERENT = 0
    LIKELY = 1  # unless another file is liker
    CERTAIN = 2


class Comparison(NamedTuple):
    verdict: Verdict
    change: float = 0.0


def compare(richer: bytes, poorer: bytes, tones: Tones, stand_alone: bool) -> Comparison:
    """`stand_alone` says that no other picture of the set is nearly as like either of them."""
    height, width = measure(richer)
    size = None
    if height * width > _MOST_PIXELS:
        height, width = measure(poorer)
        shrink = max(2, (4 * height * width / _MOST_PIXELS) ** 0.5)
        size = max(1, round(height / shrink)), max(1, round(width / shrink))
    original, copy = decode(richer, size, tones), decode(poorer, size, tones)
    target, image = copy.pixels, Image.fromarray(original.pixels)

    remade, error = image, np.inf
    for resampling in _FILTERS if original.pixels.shape != target.shape else _FILTERS[:1]:
        resized = image.resize(target.shape[1::-1], resampling)
        candidate = _distance(np.asarray(resized), target)
        if candidate < error:
            remade, error = resized, candidate
        if size is None and copy.loss not in (LOSSLESS, OTHER_CODEC):
            candidate = _distance(_saved_like(resized, poorer), target)
        if candidate <= min(_ROUNDING, 0.1 * target.std()) and size is None:
            return Comparison(Verdict.CERTAIN)

    same_size = original.size == copy.size
    if same_size and original.loss == copy.loss != OTHER_CODEC:  # two shots from one camera, unless next to equal
        has_cause = stand_alone and error <= 2 * _ROUNDING
    elif same_size:
        has_cause = stand_alone or size is not None or copy.loss == OTHER_CODEC != original.loss
    else:  # a few pixels more or less is another crop
        is_rescaled = max(abs(a / b - 1) for a, b in zip(original.size, copy.size, strict=True)) > 0.05
        has_cause = is_rescaled and (stand_alone or min(copy.size) >= _DETAILED)
    if has_cause and _differ_by_noise(remade, Image.fromarray(target)):
        return Comparison(Verdict.LIKELY, error)
    return Comparison(Verdict.DIFFERENT)


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    change = np.subtract(one, other, dtype=np.float32).ravel()
    return float(np.sqrt(change @ change / change.size))


def _saved_like(image: Image.Image, jpeg: bytes) -> np.ndarray:
    """The image after a round trip through JPEG, with that file's own tables."""
    try:
        with JpegImagePlugin.JpegImageFile(io.BytesIO(jpeg)) as model:
            settings = {"qtables": model.quantization, "subsampling": JpegImagePlugin.get_sampling(model)}
            image.convert("L" if model.mode == "L" else "RGB").save(buffer := io.BytesIO(), "JPEG", **settings)
    except (OSError, ValueError):  # tables that Pillow reads but does not write
        return np.asarray(image)
    return decode(buffer.getvalue(), None).pixels


def _differ_by_noise(one: Image.Image, other: Image.Image) -> bool:
    first, second = (_patch_means(np.asarray(image.convert("L"), np.float32)) for image in (one, other))
    change = first - second
    contrast = max(first.std(), second.std())
    if change.std() > min(_USUAL_CHANGE, _CHANGE_TO_CONTRAST * contrast) or np.abs(change).max() > _LARGEST_CHANGE:
        return False
    colours = [np.asarray(image.reduce(2 * _PATCH), np.float32) for image in (one, other)]
    return abs(change.mean()) <= _USUAL_CHANGE and np.abs(colours[0] - colours[1]).max() <= _LARGEST_COLOUR_CHANGE


def _patch_means(values: np.ndarray) -> np.ndarray:
    """Of every patch, at every place."""
    for _ in range(2):
        length = min(_PATCH, len(values))
        values = np.mean([values[start : len(values) - length + 1 + start] for start in range(length)], 0).T
    return values
