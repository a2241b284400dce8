"""What augmentation to apply, and the random numbers for it. `augment` applies them."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from nin.records import Fraction, Record

DRAWS = 12  # an affine map (6), a gain and an offset, and a cutout's left, right, top and bottom


class Augmentation(Record, frozen=True, kw_only=True):
    """Each amount is the largest change either way. None of them alters hue or, except `flip`, handedness."""

    flip: bool | None = False  # None: mirror only the named sets where that is safe
    alternate_flips: bool = False  # mirror each image in every other epoch, not at random
    upend: bool = False  # mirror top and bottom too, where `flip` mirrors
    shift: Fraction = 0.0  # of the side
    whole_pixels: bool = True
    fill: Literal["zeros", "reflection", "border"] = "zeros"
    zoom: Fraction = 0.0
    stretch: Fraction = 0.0  # of the width against the height
    rotate: Annotated[float, Meta(ge=0, le=180)] = 0.0  # degrees
    light: Fraction = 0.0  # contrast, and brightness in standard deviations
    cutout: Fraction = 0.0  # the side of a blanked box, as a part of the image's

    def describe(self) -> str:
        amounts = {
            "shift": self.shift,
            "zoom": self.zoom,
            "stretch": self.stretch,
            "light": self.light,
            "cutout": self.cutout,
        }
        parts = [f"{name} {amount:.0%}" for name, amount in amounts.items() if amount]
        if self.rotate:
            parts.append(f"rotate {self.rotate:g} degrees")
        if not self.flip:
            return ", ".join([*parts, "no mirror"])
        return ", ".join([*parts, "mirror both ways" if self.upend else "mirror"])

    def draw(self, rng: np.random.Generator, turn: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """`DRAWS` numbers for each image. `turn` says which ones an alternating mirror takes in this epoch."""
        sides = np.array(size[::-1])
        u = rng.uniform(-1, 1, (len(turn), 9))
        mirror = np.where(bool(self.flip) & (turn if self.alternate_flips else u[:, 0] < 0), -1, 1)
        reach = self.shift * sides
        pixels = np.rint(u[:, 1:3] * (np.rint(reach) + 0.499)) if self.whole_pixels else u[:, 1:3] * reach
        x, y = (2 * pixels / sides).T
        scale, angle = 1 + self.zoom * u[:, 3], np.radians(self.rotate) * u[:, 4]
        cos, sin, aspect = scale * np.cos(angle), scale * np.sin(angle), sides[0] / sides[1]
        (left, top), width = ((1 - self.cutout) * u[:, 7:9] - self.cutout).T, 2 * self.cutout
        affine = [mirror * cos, -sin / aspect, x, mirror * sin * aspect, cos, y]
        if self.upend or self.stretch:  # drawn last, so that recipes without them keep their random numbers
            down, wider = rng.uniform(-1, 1, (2, len(turn)))
            upend = np.where(bool(self.flip) & self.upend & (down < 0), -1, 1)
            across, along = 1 + self.stretch * wider, upend * (1 - self.stretch * wider)
            affine = [value * factor for value, factor in zip(affine, (across, along, 1) * 2, strict=True)]
        light = [1 + self.light * u[:, 5], self.light * u[:, 6]]
        return np.column_stack([*affine, *light, left, left + width, top, top + width]).astype(np.float32)
