"""How values that are not bytes become bytes."""

import math
from typing import NamedTuple

import numpy as np

from nin.errors import ImageError

ValueRange = tuple[float, float]  # what becomes black, and what white

_NO_DATA = (-99999, -32768, -32767, -9999, -999, 9999, 32767, 65535)
_HUGE = 1e20  # float files mark missing values with about 3.4e38
_PIXELS_PER_OUTLIER = 5_000


class Levels(NamedTuple):
    """The values in an image of more than 8 bits, or in a set of them."""

    least: float
    low: float  # `low` and `high` pass over no-data values and a few hot or dead pixels
    high: float
    greatest: float
    are_whole: bool = True


def levels_of(images: np.ndarray) -> np.ndarray:
    """A row of `Levels` for each image of a batch."""
    values = images.reshape(len(images), -1)
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < _HUGE, values, np.nan)
    ordered = np.sort(values, 1)  # NaN comes last
    rows = np.arange(len(ordered))
    count = np.count_nonzero(ordered == ordered, axis=1).clip(min=1)
    least, greatest = ordered[:, 0], ordered[rows, count - 1]
    first = np.count_nonzero(ordered == least[:, None], axis=1) * np.isin(least, _NO_DATA)
    last = count - 1 - np.count_nonzero(ordered == greatest[:, None], axis=1) * np.isin(greatest, _NO_DATA)
    has_data = first <= last
    first, last = np.where(has_data, first, 0), np.where(has_data, last, count - 1)
    outliers = np.minimum(3 + count // _PIXELS_PER_OUTLIER, (last - first) // 16)
    low, high = ordered[rows, first + outliers], ordered[rows, last - outliers]
    whole = np.full(len(rows), values.dtype.kind != "f")
    return np.nan_to_num(np.column_stack([least, low, high, greatest, whole]).astype(np.float64))


def extremes_of(levels: np.ndarray) -> ValueRange:
    """The least and the greatest value of a set, but for those that lie further from the rest than the rest span."""
    least, low, high, greatest = levels.T[:4]
    has_data = (low < high) | ~np.isin(low, _NO_DATA)
    if has_data.any():
        low, high = low[has_data], high[has_data]
    bottom, top = low.min(), high.max()
    if bottom == top:
        return float(least.min()), float(greatest.max())
    span = top - bottom
    near = np.concatenate([least, greatest])
    near = near[(bottom - span <= near) & (near <= top + span)]
    return float(near.min(initial=bottom)), float(near.max(initial=top))


def to_uint8(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Scale `value_range` to 0..255. NaN is black."""
    low, high = value_range
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (values.astype(np.float32) - low) * (255 / ((high - low) or 1))
    return np.fmin(np.fmax(np.rint(scaled), 0), 255).astype(np.uint8)


def file_range(levels: Levels, bits: int = 16) -> ValueRange:
    """For a file on its own: by its bit depth, or for floats by the usual scales, if its values fit those."""
    low, high = extremes_of(np.array([levels]))
    white = 2**bits - 1 if levels.are_whole else 1 if high <= 1 else 255
    return (0, white) if 0 <= low <= high <= white else (low, high)


def array_range(dtype: np.dtype, levels: np.ndarray, model_range: ValueRange | None = None) -> ValueRange:
    """For arrays: by their type and values, and by the rule of the model that they are for, if it has one."""
    if dtype == np.uint16:
        return model_range or (0, 65535)
    low, high = extremes_of(levels)
    is_fraction = dtype.kind in "bf" and -1e-3 <= low <= high <= 1.001
    is_byte = -1e-3 <= low <= high <= 255.001
    if model_range and not (is_fraction and model_range[1] > 2):
        if is_byte and model_range[1] > 255:
            raise ImageError(
                f"its {dtype} values run up to {high:g}, which could be a bright picture of 8 bits or a dark one on "
                f"the model's scale, up to {model_range[1]:g}; pass it as uint8 or as uint16"
            )
        return model_range
    if not is_byte:
        raise ImageError(f"its values run from {low:g} to {high:g}; pass raw pixels, in 0..255 or in 0..1")
    return 0, 1 if is_fraction else 255


def set_range(levels: np.ndarray) -> ValueRange:
    """One rule for a set's deep images: the bits that they use, or their own extremes if those lie close together."""
    low, high = extremes_of(levels)
    white = 1 if high <= 1 else 2 ** math.ceil(math.log2(high + 1)) - 1
    return (low, high) if low < high and (low < 0 or high - low < white / 4) else (0, white)
