"""A trained model, as users hold it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from nin.data.images.decode import Decoded, Source, copy_of, decode_for_model
from nin.data.listing import Skipped, printable
from nin.data.reading import Reading, with_labels
from nin.data.sources.tree import disk_file, has_image_suffix, is_image, walk
from nin.errors import ImageError, InputError
from nin.formats import locate
from nin.inference.engine import Engine
from nin.inference.maps import full_size_maps, require_grid
from nin.inference.prediction import Failure, Prediction
from nin.models.card import Card
from nin.parallel import batched, mapped_if_slow
from nin.tasks.task import pooled

if TYPE_CHECKING:
    from nin.inference.scoring import Evaluation
    from nin.models.model import Model
    from nin.models.network import Network

Inputs = Source | Iterable[Source]


def load(model: str | os.PathLike, device: str | None = None) -> "Classifier":
    """Open a run folder, a `.safetensors` or `.onnx` file, or a shipped model. An ONNX file needs no PyTorch."""
    path = locate(model)
    if path.suffix.lower() == ".onnx":
        from nin.inference.onnx_engine import OnnxEngine

        if device not in (None, "auto", "cpu"):
            raise InputError("nin runs ONNX files on the CPU. For another device, pass the .safetensors model.")
        return Classifier(OnnxEngine(path))
    from nin.devices import choose_device
    from nin.formats.safetensors import load_model
    from nin.inference.seen import sketches_beside
    from nin.inference.torch_engine import TorchEngine

    return Classifier(TorchEngine(load_model(path), choose_device(device)), sketches=sketches_beside(path))


class Classifier:
    def __init__(
        self, engine: Engine, history: Sequence[dict[str, float]] = (), sketches: Path | np.ndarray | None = None
    ) -> None:
        self.engine = engine
        self._sketches = sketches  # of its training images, or their file
        self._lent = False  # whether the caller has had the module, and so may have changed it
        self.history = list(history)  # each epoch's metrics, for a model that `train` returned

    @property
    def card(self) -> Card:
        return self.engine.card

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.classes

    @property
    def module(self) -> "Model":
        """The PyTorch module: uint8 NHWC images in, calibrated logits and maps out. Later answers follow any change."""
        model = self._model()
        self._lent = True
        return model

    def _catch_up(self) -> None:
        """The engine runs a folded copy. A change made through `.data` leaves no trace, so it is always made anew."""
        if self._lent:
            self.engine.refresh()

    def _model(self) -> "Model":
        if (model := getattr(self.engine, "model", None)) is None:
            raise InputError(
                "This needs the PyTorch model. Pass the run or the .safetensors file, not its ONNX export."
            )
        return model

    @property
    def network(self) -> "Network":
        """The bare network: preprocessed float NCHW images in, uncalibrated logits out."""
        return self.module.network

    def __repr__(self) -> str:
        spec = self.card.architecture
        return f"Classifier({spec.name}, {spec.size[0]}x{spec.size[1]}, {spec.classes} classes)"

    def predict(self, images: Inputs, *, threshold: float = 0.0, full_size: bool = False) -> list[Prediction]:
        """A prediction for each of some paths, folders, PIL images or arrays. An unreadable image is an error.

        Under the probability `threshold` the label is "unsure". With `full_size` an image is not resized, so that
        the maps show where in a large picture a class occurs.
        """
        predictions = []
        for result in self.stream(images, threshold=threshold, full_size=full_size):
            if isinstance(result, Failure):
                raise ImageError(f"Cannot read {result.path}: {result.error}.")
            predictions.append(result)
        return predictions

    def stream(
        self, images: Inputs, *, threshold: float = 0.0, full_size: bool = False
    ) -> Iterator[Prediction | Failure]:
        """`predict` one result at a time, in constant memory. An unreadable image gives a `Failure`."""
        if not 0 <= threshold <= 1:
            raise InputError(f"The threshold is a probability from 0 to 1, not {threshold}.")
        if full_size:
            require_grid(self.engine)
        self._catch_up()
        card, done = self.card, 0
        size = card.architecture.size
        if isinstance(images, (list, tuple)):
            self.engine.expect(len(images))
        if (ready := self._as_ready(images)) is not None and not full_size:
            self.engine.expect(len(ready))
            for start in range(0, len(ready), self.engine.batch_size):
                pixels = ready[start : start + self.engine.batch_size]
                logits, maps = self.engine(pixels)
                for i in range(len(pixels)):
                    own = None if maps is None else maps[i]
                    yield Prediction(None, logits[i], own, card, pixels[i], size, size, threshold)
            return
        for batch in self._decoded(self._sources(images), full_size):
            good = [decoded.pixels for _, decoded in batch if isinstance(decoded, Decoded)]
            answers = self._answers(good, full_size)
            for source, decoded in batch:
                path = _path_of(source)
                if isinstance(decoded, Decoded):
                    yield Prediction(
                        path, *next(answers), card, source, decoded.size, decoded.pixels.shape[:2], threshold
                    )
                else:
                    yield Failure(path or f"image {done}", decoded)
                done += 1

    def embed(self, images: Inputs) -> np.ndarray:
        """A row for each image that `predict` would take: the mean, over the image, of what the class layer reads."""
        self._catch_up()
        rows: list[np.ndarray] = []
        for batch in self._decoded(self._sources(images), full_size=False):
            pixels: list[np.ndarray] = []
            for source, decoded in batch:
                if not isinstance(decoded, Decoded):
                    raise ImageError(
                        f"Cannot read {_path_of(source) or f'image {len(rows) + len(pixels)}'}: {decoded}."
                    )
                pixels.append(decoded.pixels)
            rows.extend(self.engine.embed(np.array(pixels)))
        if not rows:
            spec = self.card.architecture
            return self.engine.embed(np.zeros((1, *spec.size, spec.channels), np.uint8))[:0]
        return np.array(rows)

    def _as_ready(self, images: Any) -> np.ndarray | None:
        """The batch, if `images` is an array that the network can take as it is."""
        spec = self.card.architecture
        if isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.ndim in (3, 4):
            batch = images if images.ndim == 4 else images[None]
            if batch.shape[1:] == (*spec.size, spec.channels):
                return batch
        return None

    def _answers(self, images: list[np.ndarray], full_size: bool) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        if full_size:
            yield from (
                (pooled(maps, self.card.task), maps) for maps in (full_size_maps(self.engine, x) for x in images)
            )
        elif images:
            logits, maps = self.engine(np.array(images))
            yield from zip(logits, [None] * len(logits) if maps is None else maps, strict=True)

    def _sources(self, images: Any) -> Iterator[Source]:
        images = _untensored(images)
        if isinstance(images, np.ndarray):  # three axes are one image if one end can be its channels
            ends = {images.shape[0], images.shape[-1]} if images.ndim == 3 else set()
            spec = self.card.architecture
            grey_batch = spec.channels == 1 and images.shape[1:] == spec.size
            single = images.ndim < 3 or (bool(ends & {1, 3, 4, spec.channels}) and not grey_batch)
        else:
            single = isinstance(images, (str, bytes, os.PathLike, Image.Image)) or not isinstance(images, Iterable)
        # A camera refills one buffer, and Pillow moves one image from frame to frame, while earlier ones wait here.
        may_change = not single and not isinstance(images, (list, tuple, np.ndarray))
        for source in [images] if single else images:
            if isinstance(source, (str, os.PathLike)) and os.path.isdir(source):  # noqa: PTH112
                unread: list[Skipped] = []
                yield from (
                    p for _, p in walk(os.fspath(source), unread) if has_image_suffix(p) or is_image(disk_file(p))
                )
                yield from (folder.path for folder in unread)
            else:
                yield _snapshot(_untensored(source)) if may_change else _untensored(source)

    def _decoded(self, sources: Iterator[Source], full_size: bool) -> Iterator[list[tuple[Source, Decoded | str]]]:
        spec, tones = self.card.architecture, self.card.tones
        size = None if full_size else spec.size

        def one(source: Any) -> tuple[Source, Decoded | str]:
            if (ready := self._as_ready(source)) is not None and len(ready) == 1:
                return source, Decoded(ready[0], spec.size)
            try:
                return source, decode_for_model(source, size, tones, spec.channels)
            except ImageError as error:
                return source, str(error)

        if full_size:
            return batched(map(one, sources), 1)
        return batched(mapped_if_slow(one, sources, 4), self.engine.batch_size)

    def evaluate(
        self,
        data: Any,
        labels: Any = None,
        *,
        groups: str | None = None,
        label_pattern: str | None = None,
        group_pattern: str | None = None,
        exclude: str | Iterable[str] | None = None,
        multi_label: bool | None = None,
    ) -> "Evaluation":
        """Score the data's test split, else its validation split, else those of its images that were not trained on.

        The data is read as the model's own was, where the options are silent.
        """
        from nin.inference.evaluation import evaluate, held_out, open_for
        from nin.inference.seen import read_sketches

        data, column = with_labels(data, labels)
        reading = Reading.of(
            labels=column,
            groups=groups,
            label_pattern=label_pattern,
            group_pattern=group_pattern,
            exclude=exclude,
            multi_label=multi_label,
        )
        self._catch_up()
        chosen = held_out(self.engine, open_for(self.card, data, reading), read_sketches(self._sketches))
        return evaluate(self.engine, chosen)

    def save(self, path: str | os.PathLike, *, half: bool = False) -> Path:
        """Write the model file. With `half`, convolution weights take 16 bits."""
        from nin.formats.safetensors import save_model

        save_model(self._model(), Path(path), half)
        return Path(path)

    def export(self, path: str | os.PathLike, *, int8: bool = False, data: Any = None) -> dict[str, Any]:
        """Write `.onnx`, `.html`, `.h5` or `.safetensors`, and return what was checked. `int8` quantises on `data`."""
        from nin.inference.export import export

        self._catch_up()
        return export(self._model(), self.engine, Path(path), int8, data)


def _path_of(source: Source) -> str | None:
    return printable(os.fspath(source)) if isinstance(source, (str, os.PathLike)) else None


def _snapshot(source: Any) -> Any:
    if isinstance(source, Image.Image):
        try:
            return copy_of(source)
        except ImageError:  # it will be reported when its turn comes
            return source
    return source.copy() if isinstance(source, np.ndarray) else source


def _untensored(value: Any) -> Any:
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value
