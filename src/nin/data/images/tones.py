"""How a set's deep and transparent images are shown: one rule, chosen on the training images and kept by the model."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from nin.data.images.depth import Levels, ValueRange, set_range

WHITE, GREY, BLACK = 255, 128, 0
_FAINT = 24  # levels between a shape and its background, under which the shape is lost
_SURELY_16_BITS = 1 << 14
_USUAL_WHITES = (255, 4095)


class Ink(IntEnum):
    """What an image has drawn on its transparency."""

    OPAQUE = 0  # it has none
    COLOURS = 1
    WHITE = 2
    BLACK = 3


class Tones(NamedTuple):
    value_range: ValueRange | None = None
    backdrop: int = WHITE  # the grey level behind transparency
    dimmest: float | None = None  # the high level of the darkest deep image


def ink_of(rgba: np.ndarray) -> Ink:
    cover = rgba[..., 3].astype(np.float32)
    if cover.min() == 255:
        return Ink.OPAQUE
    if cover.max() == 0:
        return Ink.COLOURS
    if np.average(rgba[..., :3].min(2), weights=cover) > WHITE - _FAINT:
        return Ink.WHITE
    return Ink.BLACK if np.average(rgba[..., :3].max(2), weights=cover) < _FAINT else Ink.COLOURS


def choose_tones(levels: np.ndarray, inks: np.ndarray) -> Tones:
    """`levels` has a row for each deep image."""
    backdrop = WHITE
    if Ink.WHITE in inks:
        backdrop = GREY if Ink.BLACK in inks else BLACK
    if not len(levels):
        return Tones(backdrop=backdrop)
    return Tones(set_range(levels), backdrop, float(levels[:, 2].min()))


def misfit(levels: Levels | None, ink: int, tones: Tones) -> str | None:
    """Why an image would not look to a model as it does to a person, if it would not."""
    if (ink, tones.backdrop) in ((Ink.WHITE, WHITE), (Ink.BLACK, BLACK)):
        colour = Ink(ink).name.lower()
        return f"it is {colour} on transparency, and the model puts {colour} behind that; give it a background"
    if levels is None:
        return None
    values = f"its values run from {levels.low:g} to {levels.high:g}"
    if tones.value_range is None:
        if levels.are_whole:
            is_plain = levels.low >= 0 and (levels.high == 0 or _SURELY_16_BITS <= levels.greatest <= 65535)
            is_plain = is_plain and not 0 < levels.high < _SURELY_16_BITS / 4
        else:
            is_plain = 0 <= levels.low <= levels.high <= 255
        if is_plain:
            return None
        return (
            f"{values}, which does not tell what is white, and the model knows images of 8 bits; convert it to 8 bits, "
            "as nin.read_image(path, (0, white)) does"
        )
    black, white = tones.value_range
    too_far = levels.high > white + (white - black) or levels.low < black - (white - black)
    too_dim = any(0 < levels.high <= usual < (tones.dimmest or 0) / 4 for usual in _USUAL_WHITES)
    if too_far or too_dim:
        return f"{values}, and the model knows images from {black:g} to {white:g}; scale it to that range"
    return None
