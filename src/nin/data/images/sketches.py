"""A few numbers for each image, which saving it again or rescaling it hardly moves, and a search among them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

WAVES = 8  # a sketch is the brightness as this many cosines a side
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_LEAF = 256  # images that are all compared with each other
_ONE_LEAF = 3_000  # up to here the search is exact
_TREES = 5
_MOST_BLUR = 1 / 600  # that of an image of 12 pixels. Undoing more would only magnify noise


class Neighbours(NamedTuple):
    """For each image, the nearest first. Where there are too few, the distance is infinite."""

    rows: np.ndarray
    distance: np.ndarray


@lru_cache(8)
def _cosines(length: int) -> np.ndarray:
    waves = np.cos(np.pi * np.arange(WAVES)[:, None] * (np.arange(length) + 0.5) / length) / length
    waves[1:] *= np.sqrt(2)
    waves[length:] = 0
    return waves.astype(np.float32)


def sketched(images: np.ndarray) -> np.ndarray:
    """Of RGB images. The distance of two sketches is the root mean square of the blurred difference, in levels."""
    count, height, width, _ = images.shape
    rows = _cosines(height) @ images.reshape(count, height, width * 3).astype(np.float32)
    return (rows.reshape(count, WAVES, width, 3) @ _LUMA @ _cosines(width).T).reshape(count, -1)


def comparable(sketches: np.ndarray, sizes: np.ndarray, stored: tuple[int, int]) -> np.ndarray:
    """Undo the blur that resizing to `stored` gave each image, and trust the finer waves less."""
    angles = (np.pi * np.arange(WAVES, dtype=np.float32)) ** 2 / 2
    gains = []
    for lengths, length in zip(sizes.T.astype(np.float32), stored, strict=True):
        of_a_pixel = 1 / (12 * lengths**2)  # variances, in units of the image's side
        of_the_filter = np.where(lengths == length, 0, 1 / (6 * np.minimum(lengths, length) ** 2))
        undone = np.minimum(of_a_pixel + of_the_filter, _MOST_BLUR)
        gains.append(np.exp(angles * (undone[:, None] - 1 / min(stored) ** 2)))
    return sketches.astype(np.float32) * (gains[0][:, :, None] * gains[1][:, None, :]).reshape(len(sketches), -1)


def nearest(sketches: np.ndarray, count: int, kinds: np.ndarray | None = None) -> Neighbours:
    """Each sketch's neighbours; with `kinds`, among those of other kinds.

    Each of a few random trees halves the set until the pieces are small, so the time grows about as the set does.
    """
    total, rng = len(sketches), np.random.default_rng(0)
    trees = 1 if total <= _ONE_LEAF else _TREES
    index: np.ndarray = np.zeros((total, trees, count), np.int64)
    squares: np.ndarray = np.full((total, trees, count), np.inf, np.float32)
    for tree in range(trees):
        for leaf in _leaves(sketches, rng):
            found, squares[leaf, tree] = _within(sketches[leaf], count, None if kinds is None else kinds[leaf])
            index[leaf, tree] = leaf[found]
    index, squares = index.reshape(total, -1), squares.reshape(total, -1)
    index, squares = _ordered(np.lexsort((squares, index)), index, squares)
    squares[:, 1:][index[:, 1:] == index[:, :-1]] = np.inf  # several trees found it
    index, squares = _ordered(np.argsort(squares, kind="stable")[:, :count], index, squares)
    return Neighbours(index, np.sqrt(squares.clip(min=0)))


def _ordered(order: np.ndarray, index: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.take_along_axis(index, order, 1), np.take_along_axis(squares, order, 1)


def _leaves(sketches: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    leaves = [np.arange(len(sketches))]
    while len(sketches) > _ONE_LEAF and len(leaves[0]) > _LEAF:
        one, other = sketches[rng.choice(len(sketches), 2, replace=False)]
        along = sketches @ (one - other)
        leaves = [half for leaf in leaves for half in _halves(leaf, along)]
    return leaves


def _halves(leaf: np.ndarray, along: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    middle = len(leaf) // 2
    order = leaf[np.argpartition(along[leaf], middle)]
    return order[:middle], order[middle:]


def _within(sketches: np.ndarray, count: int, kinds: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    centred = sketches - sketches.mean(0)
    lengths = (centred**2).sum(1)
    squares = centred @ (-2 * centred.T)
    squares += lengths  # each row's own length changes no order, and is added at the end
    np.fill_diagonal(squares, np.inf)
    if kinds is not None:
        squares[kinds[:, None] == kinds] = np.inf
    rows = np.arange(len(sketches))
    index, least = np.empty((len(rows), count), np.int64), np.empty((len(rows), count), np.float32)
    for k in range(count):
        index[:, k] = squares.argmin(1)
        least[:, k] = squares[rows, index[:, k]]
        squares[rows, index[:, k]] = np.inf
    return index, least + lengths[:, None]
