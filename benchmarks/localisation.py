"""Train on Fashion-MNIST items pasted at random on a canvas, with class labels alone, and see where the peak falls."""

import argparse
import time

import numpy as np
import torch
import torch.nn.functional as F

import nin
from nin.experiments.demo import SAMPLE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--canvas", type=int, nargs=2, default=[64, 96])
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
rng, sample = np.random.default_rng(arguments.seed), np.load(SAMPLE)


def pasted(items):
    canvases = np.zeros((len(items), *arguments.canvas), np.uint8)
    corners = rng.integers(0, np.array(arguments.canvas) - 27, (len(items), 2))
    for canvas, item, (y, x) in zip(canvases, items, corners, strict=True):
        canvas[y : y + 28, x : x + 28] = item
    return canvases[..., None], corners


def grad_cam(model, pixels):
    """On the input of the class layer, enlarged to the image as is usual."""
    kept = []
    hook = model.network.class_layer.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0]))
    logits, _ = model.module(torch.from_numpy(pixels))
    hook.remove()
    (gradient,) = torch.autograd.grad(logits.amax(1).sum(), kept)
    heat = (gradient.mean((2, 3), keepdim=True) * kept[0]).sum(1, keepdim=True).relu()
    places = F.interpolate(heat, arguments.canvas, mode="bilinear").flatten(1).argmax(1).numpy()
    return np.column_stack(np.unravel_index(places, arguments.canvas))


def our_peaks(model, pixels):
    return np.array([p.peak[::-1] for p in model.predict(pixels)])


model = nin.train(
    pasted(sample["x_train"])[0], sample["y_train"], epochs=arguments.epochs, seed=arguments.seed, device="cpu"
)
x, corners = pasted(sample["x_test"])
print(model.evaluate(x, sample["y_test"]).headline())
for name, find in (("confidence map", our_peaks), ("Grad-CAM", grad_cam)):
    start = time.perf_counter()
    offsets = np.concatenate([find(model, batch) for batch in np.array_split(x, 20)]) - corners
    took, (down, right) = time.perf_counter() - start, offsets.mean(0) - 13.5
    hits = ((offsets >= 0) & (offsets < 28)).all(1).mean()
    print(
        f"{name}: {hits:.1%} on the item; mean offset {right:+.1f} right, {down:+.1f} down; "
        f"{took / len(x) * 1e3:.2f} ms an image"
    )
