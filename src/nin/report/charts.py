"""The geometry of the report's line charts, which its template draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 440, 250
LEFT, RIGHT, TOP, BOTTOM = 50, 418, 12, 210

Points = Sequence[tuple[float, float]]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: dict[str, Points]  # in the picture's coordinates


def chart(title: str, x_label: str, lines: dict[str, Points], x_format: str = "g", y_format: str = "g") -> Chart:
    lines = {name: [p for p in points if math.isfinite(p[1])] for name, points in lines.items()}
    x, y = np.array([point for points in lines.values() for point in points]).T
    x_ticks, y_ticks = _ticks(x, 1 if x_format == "g" else 0.01), _ticks(y, 0.01)

    def place(u: float, v: float) -> tuple[float, float]:
        across, up = np.interp(u, x_ticks[[0, -1]], (LEFT, RIGHT)), np.interp(v, y_ticks[[0, -1]], (BOTTOM, TOP))
        return round(float(across), 1), round(float(up), 1)

    return Chart(
        title,
        x_label,
        [(place(t, 0)[0], format(t, x_format)) for t in x_ticks],
        [(place(0, t)[1], format(t, y_format)) for t in y_ticks],
        {name: [place(*point) for point in points] for name, points in lines.items() if points},
    )


def _ticks(values: np.ndarray, least_step: float) -> np.ndarray:
    """About five round values that span `values`."""
    rough = max(np.ptp(values) / 5, least_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(m * power for m in (1, 2, 5, 10) if m * power >= rough - 1e-12)
    last = math.ceil(values.max() / step - 1e-9)
    return np.arange(min(math.floor(values.min() / step + 1e-9), last - 1), last + 1) * step
