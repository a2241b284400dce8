"""Figures of merit."""

import math


def wilson(hits: float, count: float, z: float = 1.959964) -> tuple[float, float]:
    centre, spread = hits + z**2 / 2, z * math.sqrt(hits * (count - hits) / count + z**2 / 4)
    return max(0.0, (centre - spread) / (count + z**2)), min(1.0, (centre + spread) / (count + z**2))
