"""Draw the manual's picture of an inspection job: synthetic brushed plates, some with a scratch or a pit."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

import nin
from nin.inference import pictures

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture")
arguments = parser.parse_args()
rng, SIDE = np.random.default_rng(0), 128


def plate(kind):
    brushing = 60 * gaussian_filter(rng.normal(size=(SIDE, SIDE)), (0.6, 6))
    lighting = 500 * gaussian_filter(rng.normal(size=(SIDE, SIDE)), 20)
    image = Image.fromarray((rng.uniform(110, 170) + brushing + lighting).clip(0, 255).astype(np.uint8))
    pen, (x, y), angle = ImageDraw.Draw(image), rng.uniform(12, SIDE - 12, 2), rng.uniform(0.5, 2.6)
    if kind == "scratch":
        pen.line((x, y, x + 12 * np.cos(angle), y + 12 * np.sin(angle)), 205)
    if kind == "pit":
        pen.ellipse((x - 2, y - 2, x + 1, y + 1), 75)
    return image


with tempfile.TemporaryDirectory() as scratch:
    for kind, count in (("good", 120), ("scratch", 40), ("pit", 40)):
        Path(scratch, kind).mkdir()
        for i in range(count):
            plate(kind).save(Path(scratch, kind, f"{i}.png"))
    model = nin.train(scratch)
kinds = ["good", "scratch", "pit", "good", "scratch"]
predictions = model.predict([plate(kind) for kind in kinds])
plates = [(Image.fromarray(p.image(192)), kind) for p, kind in zip(predictions, kinds, strict=True)]
maps = [(p.overlay(side=192), f"{p.confidence:.0%}: {p.label}") for p in predictions]
pictures.grid([plates, maps]).quantize(128).save(arguments.picture, optimize=True)
