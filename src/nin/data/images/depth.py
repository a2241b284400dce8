"""How values that are not bytes become bytes."""

import math

import numpy as np

from nin.errors import ImageError

ValueRange = tuple[float, float]  # what becomes black, and what white


def to_uint8(values: np.ndarray, value_range: ValueRange | None = None) -> np.ndarray:
    """Scale `value_range` to 0..255. Without one, the array's type and values say what it holds."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "biuf":
        raise ImageError(f"pixels must be numbers, not {values.dtype}")
    low, high = value_range or array_range(values.dtype, (float(values.min()), float(values.max())))
    return np.rint((values.astype(np.float32) - low) * (255 / ((high - low) or 1))).clip(0, 255).astype(np.uint8)


def array_range(dtype: np.dtype, extremes: ValueRange) -> ValueRange:
    if dtype.kind == "u" and dtype.itemsize == 2:
        return 0, 65535
    low, high = extremes
    if not -1e-3 <= low <= high <= 255.001:
        raise ImageError(f"its values run from {low:g} to {high:g}; pass raw pixels, in 0..255 or in 0..1")
    return 0, 1 if dtype.kind in "bf" and high <= 1.001 else 255


def set_range(extremes: ValueRange) -> ValueRange:
    """One rule for a set's deep images: the bits that they use, or their own extremes if those lie close together."""
    low, high = extremes
    white = 1 if high <= 1 else 2 ** math.ceil(math.log2(high + 1)) - 1
    return (low, high) if low < high and (low < 0 or high - low < white / 4) else (0, white)
