"""Drawing maps over images."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# From cold to hot: the colour, and how much of the image it covers.
_RAMP = np.array([(10, 15, 60, 140), (90, 30, 140, 130), (215, 50, 70, 135), (255, 150, 20, 150), (255, 245, 110, 165)])
_GAP, _CAPTION = 6, 22


def palette() -> np.ndarray:
    """Red, green, blue and cover, for each of 256 degrees of heat."""
    steps = np.linspace(0, len(_RAMP) - 1, 256)
    return np.column_stack([np.interp(steps, range(len(_RAMP)), channel) for channel in _RAMP.T]).astype(np.uint8)


def overlay(image: np.ndarray, heat: np.ndarray) -> Image.Image:
    """`heat`, from 0 to 1, over an RGB image of the same size."""
    tint = Image.fromarray((heat * 255).astype(np.uint8))
    tint.putpalette(palette().tobytes(), "RGBA")
    colours, picture = tint.convert("RGBA"), Image.fromarray(image)
    picture.paste(colours, mask=colours)
    return picture


def sheet(image: np.ndarray, top: Sequence[tuple[str, float]], heats: np.ndarray, strongest: np.ndarray) -> Image.Image:
    maps = [(overlay(image, heat), f"{p:.0%}: {name}") for heat, (name, p) in zip(heats, top, strict=True)]
    masked = [(Image.fromarray(np.where(mask[..., None], image, image // 8)), "top 10%") for mask in strongest]
    return grid([[(Image.fromarray(image), "image"), *maps], [None, *masked]])


def grid(rows: Sequence[Sequence[tuple[Image.Image, str] | None]]) -> Image.Image:
    """Pictures in rows, each under its caption."""
    tiles = [(i, j, *cell) for i, row in enumerate(rows) for j, cell in enumerate(row) if cell]
    width = max(96, *(picture.width for _, _, picture, _ in tiles)) + _GAP
    height = max(picture.height for _, _, picture, _ in tiles) + _CAPTION + _GAP
    page = Image.new("RGB", (width * max(map(len, rows)) + _GAP, height * len(rows) + _GAP), "white")
    draw = ImageDraw.Draw(page)
    for i, j, picture, caption in tiles:
        x, y, caption = _GAP + j * width, _GAP + i * height, " ".join(caption.split())[:80]
        while draw.textlength(caption, _font()) > width - _GAP:
            caption = caption[:-2] + "…"
        draw.text((x, y + 2), caption, "black", _font())
        page.paste(picture, (x, y + _CAPTION))
    return page


@cache
def _font() -> ImageFont.FreeTypeFont:
    """Matplotlib's copy of DejaVu Sans, found without the cost of importing Matplotlib."""
    matplotlib = find_spec("matplotlib")
    assert matplotlib and matplotlib.origin
    return ImageFont.truetype(Path(matplotlib.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", 13)
