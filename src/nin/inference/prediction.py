"""The answer for one image."""

import io
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from nin.data.images.decode import Source, decode
from nin.errors import InputError, unknown
from nin.inference import pictures
from nin.inference.maps import Placement, heat, heat_of_odds
from nin.models.card import Card

UNSURE = "unsure"

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Failure:
    """An image that got no answer."""

    path: str
    error: str


@dataclass(eq=False, repr=False)
class Prediction:
    path: str | None  # None for an image that was not a file
    logits: np.ndarray  # calibrated, in the order of `classes`
    maps: np.ndarray | None  # classes x height x width; each pools to its logit. None under a dense head
    card: Card
    source: Source
    size: tuple[int, int]  # height and width of the upright image
    seen: tuple[int, int]  # and as the network got it
    threshold: float

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.classes

    @cached_property
    def probabilities(self) -> dict[str, float]:
        return dict(zip(self.classes, self.card.task.probabilities(self.logits).tolist(), strict=True))

    @cached_property
    def _decision(self) -> np.ndarray:
        return self.card.task.decide(self.card.task.probabilities(self.logits))

    @property
    def labels(self) -> list[str]:
        """What is present: any number of labels, or one class, or nothing against a background."""
        task = self.card.task
        present = np.flatnonzero(self._decision) if task.is_multi_label else [int(self._decision)]
        return [self.classes[i] for i in present if i != task.background]

    @property
    def best(self) -> str:
        """The likeliest class, however unlikely. Against a background, the operating point decides."""
        return self.classes[self.logits.argmax() if self.card.task.is_multi_label else int(self._decision)]

    @property
    def confidence(self) -> float:
        """The probability of `best`. With several labels, that of the least sure answer."""
        return float(self.card.task.confidence(self.card.task.probabilities(self.logits)))

    @property
    def unsure(self) -> bool:
        """Whether the confidence is under the threshold."""
        return bool(self.threshold) and self.confidence < self.threshold

    @property
    def label(self) -> str:
        """`best`, or `labels` with bars between them. Or else "unsure": in brackets, if a class has that name."""
        if not self.unsure:
            return "|".join(self.labels) if self.card.task.is_multi_label else self.best
        label = UNSURE
        while label in self.classes:
            label = f"({label})"
        return label

    @property
    def shown(self) -> str:
        """The class whose map is shown unless another is asked for: the likeliest that is present, or that could be."""
        candidates = self.labels or [name for i, name in enumerate(self.classes) if i != self.card.task.background]
        return max(candidates, key=self.probabilities.__getitem__)

    def top(self, k: int) -> list[tuple[str, float]]:
        return [
            (self.classes[i], self.probabilities[self.classes[i]]) for i in np.argsort(-self.logits, kind="stable")[:k]
        ]

    @property
    def peak(self) -> tuple[int, int]:
        """(x, y) in the upright image, where the likeliest class's map is highest."""
        return self.locate()[0]

    @property
    def box(self) -> Box | None:
        """(x0, y0, x1, y1) around the peak's region, or None where nothing is present."""
        return self.locate()[1]

    def locate(self, label: str | None = None) -> tuple[tuple[int, int], Box | None]:
        """The peak and the box of any class."""
        maps, placement = self._placed()
        index, finds = self._index(label), self.card.task.is_presence
        if finds and self._strengths()[index] < 1:
            return placement.peak(maps[index]), None
        return placement.peak(maps[index]), placement.box(maps[index], finds)

    def _strengths(self) -> np.ndarray:
        """Each label's probability over its threshold. It is 1 or more for one that is present."""
        task, probabilities = self.card.task, self.card.task.probabilities(self.logits)
        strengths = probabilities / np.maximum([task.threshold(i) for i in range(len(probabilities))], 1e-30)
        strengths[[self.classes.index(label) for label in self.labels]] = 1
        if task.background is not None:
            strengths[task.background] = 0
        return strengths

    def _heat(self, maps: np.ndarray) -> np.ndarray:
        return heat_of_odds(maps, self._strengths()) if self.card.task.is_presence else heat(maps)

    def overlay(self, label: str | None = None, side: int | None = None, alone: bool = False) -> Image.Image:
        """The upright image under a class's map, the likeliest by default. `side` sets its longer side.

        A map that is `alone` is drawn against its own peak, so that it shows even if its class is absent.
        """
        maps, placement = self._placed()
        image, index = self.image(side), self._index(label)
        warmth = heat(maps[index]) if alone else self._heat(maps)[index]
        return pictures.overlay(image, placement.resample(warmth, image.shape[:2]))

    def sheet(self, k: int = 5, side: int = 192) -> Image.Image:
        """The `k` likeliest classes' maps on one scale, above the paper's view of the top 10% of activations."""
        maps, placement = self._placed()
        image, top = self.image(side), self.top(k)
        if (background := self.card.task.background) is not None:  # its map is blank
            top = [entry for entry in self.top(k + 1) if entry[0] != self.classes[background]][:k]
        chosen = [self._index(name) for name, _ in top]
        heats = placement.resample(self._heat(maps)[chosen], image.shape[:2])
        strongest = placement.resample(maps[chosen], image.shape[:2]) > np.quantile(self._compared(maps), 0.9)
        return pictures.sheet(image, top, heats, strongest)

    def _compared(self, maps: np.ndarray) -> np.ndarray:
        background = self.card.task.background
        return maps if background is None else np.delete(maps, background, 0)

    def image(self, side: int | None = None) -> np.ndarray:
        """The upright image in RGB, at its own size or with this longer side."""
        scale = side / max(self.size) if side else 1
        size = max(1, round(self.size[0] * scale)), max(1, round(self.size[1] * scale))
        channels = self.card.architecture.channels
        pixels = decode(self.source, size, self.card.tones, 3 if channels == 1 else channels).pixels
        return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]

    def _index(self, label: str | None) -> int:
        if label is not None and label not in self.classes:
            raise unknown("class", label, self.classes)
        return self.classes.index(self.shown if label is None else label)

    def _placed(self) -> tuple[np.ndarray, Placement]:
        if self.maps is None or self.card.grid is None:
            raise InputError(f"{self.card.architecture.name} has a dense head, so it has no confidence maps.")
        return self.maps, Placement(self.card.grid, self.seen, self.size)

    def __repr__(self) -> str:
        return f"Prediction({self.label!r}, {self.confidence:.1%}{f', {self.path!r}' * bool(self.path)})"

    def _repr_png_(self) -> Any:
        if self.maps is None:
            return None
        self.sheet(4, 160).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
