"""MNIST's digits on a noisy canvas, with image labels alone: are the labels right, and is the peak on the digit?"""

import argparse
import time

import numpy as np

import nin

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mnist", help="an .npz file")
parser.add_argument("--one", action="store_true", help="exactly one digit, as an ordinary class; else none to three")
parser.add_argument("--canvas", type=int, default=112)
parser.add_argument("--images", type=int, default=3000)
parser.add_argument("--tune", action="store_true", help="score on other training digits, and not on the test digits")
parser.add_argument("--backbone")
parser.add_argument("--epochs", type=int)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out")
arguments = parser.parse_args()
rng, mnist = np.random.default_rng(arguments.seed), dict(np.load(arguments.mnist))


def canvases(digits, labels, count):
    """The images, and for each the corner (x, y) of every digit in it, by name. Digits do not overlap."""
    images, places = rng.integers(0, 64, (count, arguments.canvas, arguments.canvas), dtype=np.uint8), []
    for image in images:
        wanted, corners = 1 if arguments.one else rng.integers(4), {}
        while len(corners) < wanted:
            i, (x, y) = rng.integers(len(digits)), rng.integers(arguments.canvas - 27, size=2)
            if str(labels[i]) not in corners and all(max(abs(x - u), abs(y - v)) >= 28 for u, v in corners.values()):
                image[y : y + 28, x : x + 28] = np.maximum(image[y : y + 28, x : x + 28], digits[i].squeeze())
                corners[str(labels[i])] = x, y
        places.append(corners)
    return images, places


x, places = canvases(mnist["x_train"][:50_000], mnist["y_train"][:50_000], arguments.images)
labels = [next(iter(corners)) if arguments.one else list(corners) for corners in places]
options = {name: getattr(arguments, name) for name in ("backbone", "epochs", "seed", "out")}
start = time.perf_counter()
model = nin.train(x, labels, multi_label=not arguments.one, **options)
seconds = time.perf_counter() - start

held_out = (
    (mnist["x_train"][50_000:], mnist["y_train"][50_000:]) if arguments.tune else (mnist["x_test"], mnist["y_test"])
)
x, places = canvases(*held_out, 500)
predictions = model.predict(x[..., None])
right = np.mean([set(p.labels) == set(corners) for p, corners in zip(predictions, places, strict=True)])
pairs = [(p, name, corner) for p, corners in zip(predictions, places, strict=True) for name, corner in corners.items()]
offsets = np.array([np.subtract(p.locate(name)[0], corner) - 13.5 for p, name, corner in pairs])
at_an_edge = np.array([min(corner) < 8 or max(corner) > arguments.canvas - 36 for _, _, corner in pairs])
on_it = (np.abs(offsets) < 14).all(1)
print(
    f"All labels right {right:.1%}; peak on the digit {on_it.mean():.1%}, at the edges {on_it[at_an_edge].mean():.1%}; "
    f"median offset {np.median(offsets, 0).tolist()}, distance {np.median(np.hypot(*offsets.T)):.1f}; {seconds:.0f} s"
)
