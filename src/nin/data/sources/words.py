"""What the names of folders, files and columns say."""

import re
from collections.abc import Collection
from functools import lru_cache

_SPLITS = {
    "train": ("train", "training", "trainval"),
    "val": ("val", "valid", "validation", "validate", "dev"),
    "test": ("test", "testing", "eval", "evaluation", "holdout"),
}
_SPLIT_OF = {word: split for split, known in _SPLITS.items() for word in known}
_SPLIT_FILLERS = ("set", "data", "dataset", "images", "split", "seg")
_GLUED_SPLIT = re.compile(r"(trainval|train|test|val)(?:ing)?(?:set|data|list|images|imgs|labels)")

_CONTAINERS = frozenset({"image", "images", "img", "imgs", "jpg", "jpeg", "png", "frames", "data", "dataset", "input"})
_QUALIFIERS = frozenset({"all", "raw", "original", "resized", "cropped", "v", "x"})
_SHARDS = _CONTAINERS | {"part", "shard", "batch", "chunk", "vol", "volume", "disk", "fold", "folder", "archive", "set"}
_ANNOTATIONS = frozenset({"annotation", "annotations", "groundtruth", "trimaps", "segmentations", "pixellabels"})
_MASKS = _ANNOTATIONS | {"mask", "masks", "gt", "truth", "label", "labels", "seg", "segmentation", "trimap", "anno"}
_UNLABELLED = frozenset({"unlabeled", "unlabelled", "unsorted"})

# What several images can be of, from the widest down.
PEOPLE = ("patient", "subject", "subj", "participant", "person", "individual", "donor", "writer", "driver", "identity")
SPECIMENS = ("case", "study", "exam", "lesion", "specimen", "slide", "wsi", "series", "scan", "session")
CLIPS = ("video", "vid", "clip", "movie", "recording", "sequence", "seq", "track")


@lru_cache(1 << 14)
def words(name: str) -> tuple[str, ...]:
    """`TrainImages_v2` is train, images, v, 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return tuple(re.findall(r"[^\W\d_]+|\d+", spaced.casefold()))


def letters(name: str) -> list[str]:
    """The words that are not numbers."""
    return [word for word in words(name) if not word.isdecimal()]


def stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def split_named(name: str) -> str | None:
    """The split that a name stands for, and for nothing else: `Valid`, `seg_train`, `test set`."""
    rest = [word for word in words(name) if word not in _SPLIT_FILLERS]
    return _SPLIT_OF.get("".join(rest))


def splits_mentioned(name: str) -> set[str]:
    found = set()
    for word in words(name):
        glued = _GLUED_SPLIT.fullmatch(word)
        if split := _SPLIT_OF.get(glued[1] if glued else word):
            found.add(split)
    return found


def split_mentioned(name: str) -> str | None:
    """The one split in a longer name: `cars_train`, `test1`, `ISIC_Training_Input`."""
    found = splits_mentioned(name)
    if found == {"train", "val"}:
        return "train"
    return found.pop() if len(found) == 1 else None


def split_folders(siblings: Collection[str]) -> dict[str, str]:
    """Which of some folders are named for splits. `train_station` and `test_tube` among many others are not."""
    mentioned = {name: split for name in siblings if (split := split_mentioned(name))}
    if len(set(mentioned.values())) > 1 and 2 * len(mentioned) > len(siblings):
        return mentioned
    return {name: split for name in siblings if (split := split_named(name))}


def is_container(name: str) -> bool:
    """`images`, `JPEGImages`, `raw_data`: it says that there are pictures, and not of what."""
    found = set(letters(name)) - _QUALIFIERS
    return bool(found) and found <= _CONTAINERS


def is_shard(name: str) -> bool:
    """`part_1`, `HAM10000_images_part_2`, `batch3`."""
    found = words(name)
    return len(found) > 1 and found[-1].isdecimal() and found[-2] in _SHARDS


def is_annotation(name: str) -> bool:
    return "".join(letters(name)) in _ANNOTATIONS


def mentions_masks(name: str) -> bool:
    return is_annotation(name) or not _MASKS.isdisjoint(words(name))


def is_unlabelled(name: str) -> bool:
    return not _UNLABELLED.isdisjoint(words(name))


def is_numbered(name: str, kinds: Collection[str]) -> bool:
    """`video_07`, for kinds that hold "video"."""
    found = words(name)
    return len(found) > 1 and found[0] in kinds and found[1].isdecimal()
