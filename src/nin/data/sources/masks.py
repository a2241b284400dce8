"""Tell the masks of a segmentation set from its pictures."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nin.data.images.decode import raw_sample
from nin.data.sources import words
from nin.data.sources.tree import Place, Tree
from nin.errors import ImageError

_TAG = re.compile(
    r"[ _.-]+(mask|masks|seg|segmentation|gt|label|labels|anno|annotation|trimap|superpixels)(?:[ _-]?\d+)?$", re.I
)
_TAG_HINT = re.compile("mask|seg|gt|label|anno|trimap|superpixels")
_SAMPLED = 7  # files that speak for all that are named alike


class Pair(NamedTuple):
    suspect: Place
    picture: Place


def find_masks(images: Tree) -> set[Place]:
    """Names raise the suspicion. Since a class may be called `mask`, the content of a few files settles it."""
    names = "\n".join(place[-1] for place in images).lower()
    by_stem = defaultdict(list)
    may_have_twins = _TAG_HINT.search(names) or len({place[-1].rpartition(".")[2] for place in images}) > 1
    for place in images if may_have_twins else ():
        by_stem[place[:-1], words.stem(place[-1])].append(place)
    masks = set(_tagged(by_stem))
    for pairs in (*_same_stems(by_stem), *_named_as_masks(images, masks)):
        sample = pairs[:: -(-len(pairs) // _SAMPLED)]
        if 2 * sum(_is_mask_of(images, pair) for pair in sample) > len(sample):
            masks.update(pair.suspect for pair in pairs)
    return masks


def _tagged(by_stem: dict[tuple[Place, str], list[Place]]) -> Iterator[Place]:
    """`a_mask.png` beside `a.jpg`, or beside `a_image.jpg`."""
    for (folder, name), places in by_stem.items():
        if _TAG_HINT.search(name.lower()) and (tag := _TAG.search(name)):
            bare, separator = name[: tag.start()], name[tag.start()]
            twins = (bare, *(bare + separator + word for word in ("image", "img", "rgb", "sat")))
            if any((folder, twin) in by_stem for twin in twins):
                yield from places


def _same_stems(by_stem: dict[tuple[Place, str], list[Place]]) -> Iterator[list[Pair]]:
    """`a.png` beside `a.jpg`, for each two suffixes."""
    families = defaultdict(list)
    for places in by_stem.values():
        if len(places) > 1:
            for pair in (Pair(one, other) for one in places for other in places if one != other):
                families[tuple(place[-1].rpartition(".")[2].lower() for place in pair)].append(pair)
    yield from families.values()


def _named_as_masks(images: Tree, found: set[Place]) -> Iterator[list[Pair]]:
    """The files under a name such as `ground_truth` or `mask_12.png`, each with some picture from elsewhere."""
    holders = {place[:-1] for place in images}
    shared = set.intersection(*map(set, holders)) if holders else set()
    named = {holder: [n for n in holder if n not in shared and words.mentions_masks(n)] for holder in holders}
    others, families = [], defaultdict(list)
    for place in images:
        if place in found:
            continue
        if names := named[place[:-1]]:
            families[names[-1]].append(place)
        elif (hint := _TAG_HINT.search(place[-1].lower())) and words.mentions_masks(place[-1]):
            families[f"*{hint[0]}*"].append(place)
        else:
            others.append(place)
    for places in families.values() if others else ():
        yield [Pair(place, others[i * len(others) // len(places)]) for i, place in enumerate(places)]


def _is_mask_of(images: Tree, pair: Pair) -> bool:
    try:
        suspect, picture = (raw_sample(images[place].read()) for place in pair)
    except ImageError:
        return False
    is_copy = np.linalg.norm(suspect - picture) < 0.6 * np.linalg.norm(picture - picture.mean())
    return _has_few_values(suspect) and not _has_few_values(picture) and not is_copy


def _has_few_values(values: np.ndarray) -> bool:
    """Soft edges and JPEG add many rare ones."""
    counts = np.sort(np.unique(values, return_counts=True)[1])
    return len(counts) <= 16 or counts[-6:].sum() >= 0.93 * values.size
