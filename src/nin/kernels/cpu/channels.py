"""What batch norm, a bias and a ReLU come to: sums over each channel, and a scale and shift of it.

Arrays are (pixels, channels). Sums run in float32 over a few rows at a time, and then join float64 totals.
"""

import numpy as np

from nin.kernels.cpu.arrays import kernel, narrow, widen

_RUN = 256
_ZERO = np.float32(0)


@kernel
def measure(z: np.ndarray, totals: np.ndarray) -> None:
    """Add the sums of `z` and of its square. They are taken about a pivot, so that the variance does not cancel."""
    rows, channels = z.shape
    pivot, first, second = (
        np.empty(channels, np.float32),
        np.empty(channels, np.float32),
        np.empty(channels, np.float32),
    )
    for start in range(0, rows, _RUN):
        count = min(_RUN, rows - start)
        for c in range(channels):
            pivot[c], first[c], second[c] = widen(z[start, c]), 0, 0
        for i in range(start, start + count):
            for c in range(channels):
                d = widen(z[i, c]) - pivot[c]
                first[c] += d
                second[c] += d * d
        for c in range(channels):
            p = np.float64(pivot[c])
            totals[0, c] += first[c] + count * p
            totals[1, c] += second[c] + (2 * np.float64(first[c]) + count * p) * p


@kernel
def measure_backward(grad: np.ndarray, z: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    """`grad`, and what reaches `z` through its two sums."""
    for i in range(z.shape[0]):
        for c in range(z.shape[1]):
            out[i, c] = narrow(widen(grad[i, c]) + (terms[0, c] + terms[1, c] * widen(z[i, c])), out)


@kernel
def activate(z: np.ndarray, affine: np.ndarray, out: np.ndarray) -> None:
    """`relu(z * affine[0] + affine[1])`."""
    for i in range(z.shape[0]):
        for c in range(z.shape[1]):
            value = widen(z[i, c]) * affine[0, c] + affine[1, c]
            out[i, c] = narrow(_ZERO if value < 0 else value, out)


@kernel
def activate_backward(grad: np.ndarray, z: np.ndarray, affine: np.ndarray, out: np.ndarray, totals: np.ndarray) -> None:
    """Write the gradient of `z`, and add that of `affine` to `totals`."""
    rows, channels = z.shape
    by_scale, by_shift = np.empty(channels, np.float32), np.empty(channels, np.float32)
    for start in range(0, rows, _RUN):
        for c in range(channels):
            by_scale[c] = by_shift[c] = 0
        for i in range(start, min(start + _RUN, rows)):
            for c in range(channels):
                value, g, scale = widen(z[i, c]), widen(grad[i, c]), affine[0, c]
                g = g if value * scale + affine[1, c] > 0 else _ZERO
                by_scale[c] += g * value
                by_shift[c] += g
                out[i, c] = narrow(g * scale, out)
        for c in range(channels):
            totals[0, c] += by_scale[c]
            totals[1, c] += by_shift[c]
