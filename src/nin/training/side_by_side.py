"""A student beside its teacher, on images that neither was trained on."""

import time
from collections.abc import Iterator

import numpy as np

from nin.data.dataset import Dataset, Images
from nin.inference.engine import Engine
from nin.inference.seen import read_sketches, were_trained_on
from nin.inference.torch_engine import TorchEngine
from nin.training.teacher import Teacher

_MOST_IMAGES = 1000  # a teacher is slow
_SECONDS = 0.5


def side_by_side(teacher: Teacher, student: TorchEngine, dataset: Dataset) -> Iterator[str]:
    """Lines of a table."""
    split = "test" if "test" in dataset.splits else "val"
    engine, accuracies, heading = teacher.classifier.engine, ["-", "-"], "Accuracy"
    if images := _unseen(dataset.splits.get(split), engine):
        own = np.concatenate([student(pixels)[0] for pixels in images.batches(student.batch_size)])
        accuracies = [
            _accuracy(engine, teacher.logits(images), images, dataset),
            _accuracy(student, own, images, dataset),
        ]
        heading = f"On {len(images):,} {'test' if split == 'test' else 'validation'} images"
    yield f"{'':7}  {heading}  File, MB  Images a second"
    student_bytes = sum(array.nbytes for array in (*student.model.state_dict().values(), *student.seen.values()))
    rows = (("Teacher", engine, teacher.path.stat().st_size), ("Student", student, student_bytes))
    for (name, runner, size), accuracy in zip(rows, accuracies, strict=True):
        yield f"{name}  {accuracy:>{len(heading)}}  {size / 1e6:8.1f}  {_rate(runner):15,.0f}"


def _unseen(images: Images | None, teacher: Engine) -> Images | None:
    if images is None:
        return None
    images = images.take(~were_trained_on(images, teacher.seen, read_sketches()))
    return images.sample(_MOST_IMAGES)


def _accuracy(engine: Engine, logits: np.ndarray, images: Images, dataset: Dataset) -> str:
    card = engine.card
    decisions = card.task.decide(card.task.probabilities(logits))
    places = np.array([card.classes.index(name) for name in dataset.classes])
    if card.task.is_multi_label:
        return f"{(decisions[:, places] == images.labels).all(1).mean():.2%}"
    return f"{(decisions == places[images.labels]).mean():.2%}"


def _rate(engine: Engine) -> float:
    """Of the network alone, in float32."""
    spec = engine.card.architecture
    pixels = np.random.default_rng(0).integers(256, size=(engine.batch_size, *spec.size, spec.channels), dtype=np.uint8)
    engine(pixels)
    began, done = time.perf_counter(), 0
    while (took := time.perf_counter() - began) < _SECONDS:
        engine(pixels)
        done += len(pixels)
    return done / took
