"""Find copies of one picture: the same pixels, or for files, the same picture saved again."""

from collections.abc import Sequence

import numpy as np

from nin.data.dataset import Images

# Re-encoding or rescaling a picture moves its stored pixels less than this, in levels of 255.
_SKETCH_DISTANCE = 4.0
_LARGEST_CHANGE = 24
_NOISE_TO_CONTRAST = 0.05
_NEIGHBOURS = 4


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """A number for each of `count` items, shared by those that a chain of pairs joins."""
    if not len(pairs):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    return connected_components(coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), (count, count)), False)[1]


def equal_pairs(values: np.ndarray) -> np.ndarray:
    """Each item with the first one that equals it."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    pairs = np.column_stack([np.arange(len(values)), first[inverse]])
    return pairs[pairs[:, 0] != pairs[:, 1]]


def copy_pairs(splits: Sequence[Images]) -> np.ndarray:
    """Pairs of copies, numbered through all the splits in turn."""
    exact = equal_pairs(np.concatenate([images.fact("look") for images in splits]))
    if not splits[0].part.files:
        return exact
    from scipy.spatial import KDTree

    starts = np.cumsum([0, *map(len, splits)])

    def pixels(i: int) -> np.ndarray:
        split = int(starts.searchsorted(i, "right")) - 1
        return splits[split].store.pixels[splits[split].rows[i - starts[split]]].astype(np.float32)

    distinct = np.delete(np.arange(starts[-1]), exact[:, 0])
    sketches = np.concatenate([images.fact("sketch") for images in splits])[distinct].astype(np.float32)
    near = KDTree(sketches).query(sketches, _NEIGHBOURS, distance_upper_bound=_SKETCH_DISTANCE, workers=-1)[1]
    rows, columns = np.nonzero((near < len(distinct)) & (near != np.arange(len(distinct))[:, None]))
    candidates = np.unique(np.sort(distinct[np.column_stack([rows, near[rows, columns]])]), axis=0)
    alike = np.array([_same_picture(pixels(a), pixels(b)) for a, b in candidates], bool)
    return np.concatenate([exact, candidates[alike]])


def _same_picture(a: np.ndarray, b: np.ndarray) -> bool:
    change = a - b
    if np.abs(change).max() > _LARGEST_CHANGE:
        return False
    return bool(np.mean(change**2) <= _NOISE_TO_CONTRAST**2 * a.var((0, 1)).mean())


def find_copies(splits: dict[str, Images]) -> list[list[tuple[str, int]]]:
    """Each picture that occurs more than once, as the split and the index of every copy."""
    names, starts = list(splits), np.cumsum([0, *map(len, splits.values())])
    pairs = copy_pairs(list(splits.values()))
    picture = components(starts[-1], pairs)
    copies: dict[int, list[tuple[str, int]]] = {}
    for i in np.unique(pairs).tolist():
        split = int(starts.searchsorted(i, "right")) - 1
        copies.setdefault(picture[i], []).append((names[split], int(i - starts[split])))
    return list(copies.values())
