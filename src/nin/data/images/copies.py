"""Find copies of one picture: the same pixels, or for files, the same picture saved again or rescaled.

Sketches name a few suspects for each file. The files themselves then decide, in `same_picture.py`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nin.data.images.same_picture import Verdict, compare
from nin.data.images.sketches import comparable, nearest
from nin.data.images.tones import Tones
from nin.errors import ImageError
from nin.parallel import mapped_if_slow

_SUSPECTS = 3
_CROWD = 4  # the neighbour whose distance says how alike different pictures are around here
_ALONE = 0.25  # of that distance
# How far a copy's sketch moves: this, times half a level plus its contrast over its shorter side.
_SAVED_AGAIN, _RESCALED = 1.5, 4.5


class Suspects(NamedTuple):
    """Pairs in order of the poorer image, and then of distance."""

    poorer: np.ndarray
    richer: np.ndarray
    stand_alone: np.ndarray  # they are far more like each other than like anything else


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


def find_pictures(
    facts: np.ndarray, stored: tuple[int, int], tones: Tones, read: Callable[[int], bytes] | None
) -> np.ndarray:
    """A number for each image, shared by copies. `read` gives a file's bytes; arrays are copies only when equal."""
    exact = equal_pairs(facts["look"])
    if read is None:
        return components(len(facts), exact)
    distinct = np.delete(np.arange(len(facts)), exact[:, 0])
    suspects = _suspects(facts[distinct], stored)

    def source_of(rows: np.ndarray) -> tuple[int, int] | None:
        """The image that the poorer one was made from: the first that is certain, or else the likest."""
        copy, best = distinct[suspects.poorer[rows[0]]], None
        for row in rows:
            original = distinct[suspects.richer[row]]
            try:
                verdict, change = compare(read(original), read(copy), tones, bool(suspects.stand_alone[row]))
            except ImageError:  # it has been moved or changed since
                continue
            if verdict is Verdict.CERTAIN:
                return copy, original
            if verdict is Verdict.LIKELY and (best is None or change < best[0]):
                best = change, original
        return (copy, best[1]) if best else None

    found = [pair for pair in mapped_if_slow(source_of, _by_poorer(suspects), 8) if pair]
    return components(len(facts), np.concatenate([exact, np.array(found, int).reshape(-1, 2)]))


def _by_poorer(suspects: Suspects) -> Iterator[np.ndarray]:
    starts = np.flatnonzero(np.diff(suspects.poorer)) + 1
    return (rows[:_SUSPECTS] for rows in np.split(np.arange(len(suspects.poorer)), starts) if len(rows))


def _suspects(facts: np.ndarray, stored: tuple[int, int]) -> Suspects:
    """A file's neighbours of another size or encoding, and its very nearest if the two stand alone."""
    sketches, sizes = comparable(facts["sketch"], facts["size"], stored), facts["size"].astype(np.int64)
    qualities = np.column_stack([sizes.prod(1), -facts["loss"].astype(np.int64), sizes[:, 0]])
    kinds = np.unique(qualities, axis=0, return_inverse=True)[1].ravel()  # a richer kind has a higher number
    index, distance = nearest(sketches, _CROWD)
    crowd = distance[:, -1]
    index, distance = index[:, :1], distance[:, :1]
    if kinds.any():
        others = nearest(sketches, _SUSPECTS, kinds)
        index, distance = np.hstack([index, others.rows]), np.hstack([distance, others.distance])
    one, other, distance = np.arange(len(facts)).repeat(index.shape[1]), index.ravel(), distance.ravel()
    is_poorer = (kinds[one] < kinds[other]) | ((kinds[one] == kinds[other]) & (one > other))
    poorer, richer = np.where(is_poorer, one, other), np.where(is_poorer, other, one)

    stand_alone = distance < _ALONE * np.maximum(crowd[poorer], crowd[richer])
    is_rescaled = (sizes[poorer] != sizes[richer]).any(1)
    skew = np.abs(sizes[poorer, 0] * sizes[richer, 1] - sizes[poorer, 1] * sizes[richer, 0])
    keeps_shape = skew <= sizes[richer].sum(1)  # but for rounding
    contrast = np.linalg.norm(sketches[:, 1:], axis=1)[richer]
    allowed = np.where(is_rescaled, _RESCALED, _SAVED_AGAIN) * (0.5 + contrast / sizes[poorer].min(1))
    kept = (distance <= allowed) & (stand_alone | ((kinds[poorer] != kinds[richer]) & keeps_shape))
    rows = np.flatnonzero(kept)
    rows = rows[np.unique(poorer[rows] * len(facts) + richer[rows], return_index=True)[1]]
    rows = rows[np.lexsort((distance[rows], poorer[rows]))]
    return Suspects(poorer[rows], richer[rows], stand_alone[rows])


def resembling(facts: np.ndarray, known: np.ndarray, stored: tuple[int, int]) -> np.ndarray:
    """Which images look like copies of `known` ones, whose files are not at hand. Sketches alone decide."""
    sketches = np.concatenate([comparable(rows["sketch"], rows["size"], stored) for rows in (facts, known)])
    is_known = np.arange(len(sketches)) >= len(facts)
    index, distance = (found[: len(facts)] for found in nearest(sketches, _CROWD, is_known))
    twin = known[(index[:, 0] - len(facts)).clip(min=0)]
    is_another_kind = (twin["size"] != facts["size"]).any(1) | (twin["loss"] != facts["loss"])
    contrast = np.linalg.norm(sketches[: len(facts), 1:], axis=1)
    allowed = _SAVED_AGAIN * (0.5 + contrast / np.minimum(twin["size"], facts["size"]).min(1))
    return is_another_kind & (distance[:, 0] <= allowed) & (distance[:, 0] < _ALONE * distance[:, -1])
