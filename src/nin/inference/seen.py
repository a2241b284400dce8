"""Which of some images a model has met. Its file knows them by their hashes, and its run by their sketches too."""

import io
from pathlib import Path

import numpy as np

from nin.data.dataset import Dataset, Images
from nin.data.images.copies import resembling
from nin.data.images.store import FACTS
from nin.files import write_whole
from nin.formats import MODEL_FILE

SKETCHES = "sketches.npy"
_SKETCH = np.dtype([(name, FACTS[name]) for name in ("key", "size", "loss", "sketch")])


def fingerprints(dataset: Dataset) -> dict[str, np.ndarray]:
    """Of the files, and of the training images' pixels, which stay the same when only a file's metadata changes."""
    splits = dataset.splits
    seen = {"train": np.unique(dataset.to_learn.fact("key"))}
    if "val" in splits:
        seen["val"] = np.unique(splits["val"].fact("key"))
    if splits["train"].part.files:
        seen["pixels"] = np.unique(dataset.to_learn.fact("look"))
    return seen


def sketches_of(images: Images) -> np.ndarray:
    if not images.part.files:
        return np.empty(0, _SKETCH)
    return images.store.facts[list(_SKETCH.names or ())][images.rows].astype(_SKETCH)


def write_sketches(folder: Path, sketches: np.ndarray) -> None:
    """A sketch is a blurred thumbnail, so they stay out of the model file, which is passed around."""
    if len(sketches):
        np.save(buffer := io.BytesIO(), sketches)
        write_whole(folder / SKETCHES, buffer.getvalue())


def sketches_beside(model: Path) -> Path | None:
    return model.absolute().with_name(SKETCHES) if model.name == MODEL_FILE else None


def read_sketches(source: Path | np.ndarray | None = None) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return source
    try:
        return np.load(source).astype(_SKETCH) if source else np.empty(0, _SKETCH)
    except (OSError, ValueError, EOFError, TypeError):  # the model has left its run, and goes by its hashes alone
        return np.empty(0, _SKETCH)


def were_trained_on(images: Images, seen: dict[str, np.ndarray], sketches: np.ndarray) -> np.ndarray:
    """The training images among `images`, and their copies."""
    keys = images.fact("key")
    trained = np.isin(keys, seen.get("train", [])) | np.isin(images.fact("look"), seen.get("pixels", []))
    absent = sketches[np.isin(sketches["key"], seen.get("train", [])) & ~np.isin(sketches["key"], keys)]
    if len(absent) and images.part.files:
        strangers = ~trained & ~np.isin(keys, seen.get("val", []))
        size = images.store.pixels.shape[1:3]
        trained[strangers] = resembling(images.store.facts[images.rows[strangers]], absent, (size[0], size[1]))
    pictures = images.picture_numbers()
    return np.isin(pictures, pictures[trained])
