"""The copies that 0.1.0 found. A run that it began has no record of its split, which is made again from these."""

import numpy as np

from nin.data.dataset import Images
from nin.data.images.copies import equal_pairs

_CELLS, _NEIGHBOURS, _CELL_DISTANCE = 4, 4, 4.0
_LARGEST_CHANGE, _NOISE_TO_CONTRAST = 24, 0.05


def first_copy_pairs(images: Images) -> np.ndarray:
    exact = equal_pairs(images.fact("look"))
    if not images.part.files:
        return exact
    from scipy.spatial import KDTree

    def pixels(i: int) -> np.ndarray:
        return images.store.pixels[images.rows[i]].astype(np.float32)

    distinct = np.delete(np.arange(len(images)), exact[:, 0])
    cells = np.array([_cell_means(images.store.pixels[row]) for row in images.rows[distinct]], np.float32)
    near = KDTree(cells).query(cells, _NEIGHBOURS, distance_upper_bound=_CELL_DISTANCE, workers=-1)[1]
    rows, columns = np.nonzero((near < len(distinct)) & (near != np.arange(len(distinct))[:, None]))
    candidates = np.unique(np.sort(distinct[np.column_stack([rows, near[rows, columns]])]), axis=0)
    alike = np.array([_are_alike(pixels(a), pixels(b)) for a, b in candidates], bool)
    return np.concatenate([exact, candidates[alike]])


def _cell_means(image: np.ndarray) -> np.ndarray:
    sums, counts = image[..., 1], 1
    for axis in (0, 1):
        edges = np.arange(_CELLS + 1) * sums.shape[axis] // _CELLS
        sums = np.add.reduceat(sums, edges[:-1], axis, np.int64)
        counts = np.multiply.outer(counts, np.diff(edges).clip(min=1))
    return np.rint(sums / counts).ravel()


def _are_alike(a: np.ndarray, b: np.ndarray) -> bool:
    change = a - b
    if np.abs(change).max() > _LARGEST_CHANGE:
        return False
    return bool(np.mean(change**2) <= _NOISE_TO_CONTRAST**2 * a.var((0, 1)).mean())
