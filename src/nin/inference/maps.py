"""Confidence maps in the coordinates of the upright image."""

from dataclasses import dataclass

import numpy as np

from nin.data.images.decode import Size
from nin.errors import InputError
from nin.inference.engine import Engine
from nin.models.card import Grid

_TILE = 512  # pixels a side, margins apart
_MAX_TILE = 2048
ODDS_DEPTH = 6.0  # under a map's peak, where a cell's odds no longer count
ABSENT_HEAT = 0.2


@dataclass(frozen=True)
class Placement:
    """Where the cells of a map lie. Coordinates run from 0 at the image's top left edge to its height or width."""

    grid: Grid
    seen: Size  # the size at which the network got the image
    size: Size  # the image's own

    def centres(self, axis: int, cells: int) -> np.ndarray:
        return (self.grid.offset[axis] + self.grid.stride * np.arange(cells)) * self.size[axis] / self.seen[axis]

    def resample(self, maps: np.ndarray, size: Size) -> np.ndarray:
        """The maps at the pixels of a picture of `size` that shows the whole image, interpolated between centres."""
        for axis in (0, 1):
            cells = maps.shape[axis - 2]
            pixels = (np.arange(size[axis]) + 0.5) * self.size[axis] / size[axis]
            places = np.interp(pixels, self.centres(axis, cells), np.arange(cells)).astype(np.float32)
            before = places.astype(int)
            low, high = (maps.take(index.clip(max=cells - 1), axis - 2) for index in (before, before + 1))
            maps = low + (high - low) * (places % 1).reshape(-1, *[1] * (1 - axis))
        return maps

    def peak(self, values: np.ndarray) -> tuple[int, int]:
        """The pixel (x, y) of the map's summit, found between cells from the highest one and its neighbours."""
        row, column = np.unravel_index(values.argmax(), values.shape)
        y, x = self._summit(0, values[:, column], int(row)), self._summit(1, values[row], int(column))
        return x, y

    def _summit(self, axis: int, line: np.ndarray, i: int) -> int:
        shift = _to_centre_of_mass(line, i) if self.grid.sharp else _to_top_of_parabola(line, i)
        place = np.interp(i + shift, np.arange(len(line)), self.centres(axis, len(line)))
        return int(np.clip(place, 0, self.size[axis] - 1))

    def box(self, values: np.ndarray, are_odds: bool = False) -> tuple[int, int, int, int]:
        """(x0, y0, x1, y1), ends excluded, around the cells that join the peak and are over half as high."""
        high = values >= (values.max() + values.min()) / 2
        if are_odds:
            high &= values >= values.max() - ODDS_DEPTH / 2
        region, queue = set(), [tuple(map(int, np.unravel_index(values.argmax(), values.shape)))]
        while queue:
            y, x = cell = queue.pop()
            if cell not in region and 0 <= y < len(high) and 0 <= x < high.shape[1] and high[y, x]:
                region.add(cell)
                queue += [(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)]
        spans = []
        for axis, (cells, summit) in enumerate(zip(zip(*region, strict=True), self.peak(values)[::-1], strict=True)):
            centres = self.centres(axis, values.shape[axis])
            edges = np.concatenate([[0], (centres[1:] + centres[:-1]) / 2, [self.size[axis]]]).clip(0, self.size[axis])
            spans.append((min(int(edges[min(cells)]), summit), max(int(np.ceil(edges[max(cells) + 1])), summit + 1)))
        return spans[1][0], spans[0][0], spans[1][1], spans[0][1]


def _to_top_of_parabola(line: np.ndarray, i: int) -> float:
    if 0 < i < len(line) - 1 and (curvature := line[i - 1] - 2 * line[i] + line[i + 1]) < 0:
        return (line[i - 1] - line[i + 1]) / (2 * curvature)
    return 0.0


def _to_centre_of_mass(line: np.ndarray, i: int) -> float:
    """Of the highest cell and its higher neighbour, above the lower one. Beyond the edge, the map is at its lowest."""
    before, top, after = np.pad(line, 1, constant_values=line.min())[i : i + 3]
    mass = top + max(before, after) - 2 * min(before, after)
    return (after - before) / mass if mass > 0 else 0.0


def heat(maps: np.ndarray) -> np.ndarray:
    """All classes on one scale: 0 at or under the mean of all the maps, and 1 at their highest point."""
    mean = maps.mean()
    return ((maps - mean) / max(maps.max() - mean, 1e-6)).clip(0, 1)


def heat_of_odds(maps: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Each label against its own peak. Under a strength of 1 it is absent, and stays cold."""
    below = maps - maps.max((1, 2), keepdims=True)
    scales = np.where(strengths >= 1, 1, ABSENT_HEAT * strengths).astype(np.float32)
    return (1 + below / ODDS_DEPTH).clip(0, 1) * scales[:, None, None]


def require_grid(engine: Engine) -> Grid:
    if engine.card.grid is None:
        raise InputError(
            f"{engine.card.architecture.name} ends in dense layers, which mix all positions, so it has no confidence "
            "maps. Use `predict`, or train a network with global average pooling."
        )
    return engine.card.grid


def full_size_maps(engine: Engine, pixels: np.ndarray) -> np.ndarray:
    """The maps of one image at its own resolution, from overlapping tiles.

    The tiles overlap by the receptive field, so the result is that of one pass. Preprocessing that looks at the whole
    image works only at the model's size; such a model gets tiles of that size, which overlap by half.
    """
    grid, least = require_grid(engine), engine.card.architecture.size
    fixed = engine.card.preprocessing in ("gcn-zca", "local-contrast") or bool(engine.card.architecture.taps)
    spans, padding = [], []
    for axis, length in enumerate(pixels.shape[:2]):
        if fixed:
            tile, margin = least[axis], least[axis] // 4 // grid.stride
        else:
            margin = min(-(-grid.field // grid.stride) // 2 + 1, (_MAX_TILE - _TILE) // 2 // grid.stride)
            tile = max(_TILE + 2 * margin * grid.stride, 2 * least[axis])
        step = max(1, tile // grid.stride - 2 * margin) * grid.stride
        starts = range(0, max(length - tile, 0) + step, step)
        spans.append([(slice(s, s + tile), s // grid.stride, margin if s else 0) for s in starts])
        padding.append((0, max(0, starts[-1] + (tile if fixed else least[axis]) - length)))
    padded = np.pad(pixels, [*padding, (0, 0)], "edge")
    reach = [side // grid.stride + grid.field for side in padded.shape[:2]]
    maps = np.zeros((len(engine.card.classes), *reach), np.float32)
    for rows, top, above in spans[0]:
        for columns, left, before in spans[1]:
            piece = engine(np.ascontiguousarray(padded[None, rows, columns]))[1]
            assert piece is not None
            bottom, right = top + piece.shape[2], left + piece.shape[3]
            maps[:, top + above : bottom, left + before : right] = piece[0, :, above:, before:]
    inside = [max(1, int((pixels.shape[axis] - grid.offset[axis]) // grid.stride) + 1) for axis in (0, 1)]
    bottom, right = (
        min(end, n) if pad[1] else end for end, n, pad in zip((bottom, right), inside, padding, strict=True)
    )
    return maps[:, :bottom, :right].copy()
