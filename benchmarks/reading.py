"""Read a folder of 12-megapixel JPEGs, beside torchvision's ImageFolder with Resize on the same cores."""

import gc
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

import nin
from nin.data.dataset import load, typical_size, working_size
from nin.data.sources import open_source
from nin.parallel import cores
from nin.training.step import Step

COUNT, ROUNDS = 96, 5


def photo(rng):
    """Detail at several scales, so that it compresses about as a photograph does."""
    layers = (Image.fromarray(rng.integers(256, size=(3 * n, 4 * n, 3), dtype=np.uint8)) for n in (4, 40, 500))
    coarse, middle, fine = (layer.resize((4000, 3000), Image.Resampling.BILINEAR) for layer in layers)
    return Image.blend(Image.blend(coarse, middle, 0.3), fine, 0.12)


def first_step(*_):
    raise StopIteration


with tempfile.TemporaryDirectory() as scratch:
    root, pictures = Path(scratch, "photos"), [photo(np.random.default_rng(seed)) for seed in range(2)]
    for i in range(COUNT):
        (root / str(i % 2)).mkdir(parents=True, exist_ok=True)
        pictures[i % 2].crop((i * 9, 0, 4000 + i * 9, 3000)).save(root / str(i % 2) / f"{i}.jpg", quality=90)
    print(f"{COUNT} files of {np.mean([f.stat().st_size for f in root.rglob('*.jpg')]) / 1e6:.1f} MB")

    rates = []
    for turn in range(ROUNDS):
        os.environ["NIN_CACHE"] = f"{scratch}/cache-{turn}"
        gc.collect()  # or a sweep over all of PyTorch's objects lands on whichever side is running
        start = time.perf_counter()
        listing = open_source(root)
        size = load(listing, working_size(typical_size(listing))).size
        ours = COUNT / (time.perf_counter() - start)

        gc.collect()
        start = time.perf_counter()
        folder = datasets.ImageFolder(root, transforms.Compose([transforms.Resize(size), transforms.PILToTensor()]))
        assert sum(len(x) for x, _ in torch.utils.data.DataLoader(folder, 4, num_workers=cores())) == COUNT
        rates.append((ours, COUNT / (time.perf_counter() - start)))
    for name, (ours, theirs) in {"first round": rates[0], f"median of {ROUNDS}": np.median(rates, 0)}.items():
        print(f"{name}: nin {ours:.1f} images/s, torchvision {theirs:.1f}: {ours / theirs:.2f} times as fast")

    train, Step.__call__, start = nin.train, first_step, time.perf_counter()
    try:
        train(root)
    except StopIteration:
        print(f"with the cache filled, the first step begins {time.perf_counter() - start:.2f} s after the imports")
