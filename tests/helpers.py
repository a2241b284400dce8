"""Small data sets and networks that the tests share."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image

from nin.cli import main
from nin.inference.classifier import Classifier
from nin.inference.torch_engine import TorchEngine
from nin.models.card import Card
from nin.models.model import Model
from nin.models.spec import Architecture, Block, Norm, Pool, Stem

SMALL = Architecture(
    name="small",
    stem=Stem(),
    norm=Norm(learn_scale=False),
    bias=False,
    blocks=(
        Block(window=3, widths=(16, 16), pool=Pool(window=2, place="inside")),
        Block(window=3, widths=(16, "classes"), linear_output=True),
    ),
)
SMALL_TOML = """
[[blocks]]
window = 3
widths = [16, 16]
pool = { kind = "max" }
dropout = 0.25

[[blocks]]
window = 3
widths = [16, "classes"]
"""
COLOURS = {"blue": (40, 60, 240), "green": (40, 230, 60), "red": (240, 50, 40)}


def blobs(count, size=(16, 16), seed=0, classes=3):
    """Noise with a square whose colour is the class. Returns the images, the labels and the squares' centres."""
    rng = np.random.default_rng(seed)
    images, labels = rng.integers(90, 150, (count, *size, 3), dtype=np.uint8), np.arange(count) % classes
    corners = rng.integers(0, np.array(size) - 5, (count, 2))
    for image, label, (y, x) in zip(images, labels, corners, strict=True):
        image[y : y + 6, x : x + 6] = list(COLOURS.values())[label]
    return images, labels, corners + 3


def noise(seed, size=(12, 12)):
    return np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_blobs(root, count, names=tuple(COLOURS), **options):
    for i, (image, label) in enumerate(zip(*blobs(count, classes=len(names), **options)[:2], strict=True)):
        save(root / names[label] / f"{options.get('seed', 0)}-{i}.png", image)
    return root


def write_files(root, *names):
    """A different small PNG at each relative path, whatever its suffix."""
    for i, name in enumerate(names):
        save(root / name, noise(i), format="PNG")
    return root


def untrained(spec, preprocessing="standardize", temperature=1.0):
    """A classifier with random weights and statistics that keep its activations alive."""
    torch.manual_seed(0)
    classes = tuple(f"c{i}" for i in range(spec.classes))
    model = Model.create(Card(architecture=spec, classes=classes, preprocessing=preprocessing, temperature=temperature))
    with torch.no_grad():
        for module in model.network.modules():
            if isinstance(module, (torch.nn.Conv2d, torch.nn.Linear)) and not spec.backbone:
                module.weight.mul_(1.7 if spec.name == "maxout" else 2.4)
            if isinstance(module, torch.nn.BatchNorm2d):
                for tensor in (module.weight, module.running_var):
                    tensor.uniform_(0.8, 1.2)
                for tensor in (module.bias, module.running_mean):
                    tensor.normal_(0, 0.1)
        if preprocessing == "standardize":
            model.preprocess.standardize.mean.uniform_(100, 140)
            model.preprocess.standardize.deviation.uniform_(50, 70)
    return Classifier(TorchEngine(model, torch.device("cpu")))


def probabilities(model, images):
    return np.array([list(p.probabilities.values()) for p in model.predict(images)])


def outputs(function, module, x, upstream=None):
    x = x.clone().requires_grad_()
    y = function(x)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y) if upstream is None else upstream
    return y, *torch.autograd.grad(y, [x, *(p for p in module.parameters() if p.requires_grad)], upstream)


def assert_near(ours, reference, tolerance):
    for a, b in zip(ours, reference, strict=True):
        assert a.shape == b.shape
        assert (a.double() - b.double()).norm() <= tolerance * (b.double().norm() + 1e-3)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def cli(*arguments):
    """Run the command in this process. An exception other than an exit fails the test, as a traceback would."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err), mock.patch.object(sys, "argv", ["nin", *map(str, arguments)]):
        try:
            main()
        except SystemExit as exit:
            return Outcome(int(exit.code or 0), out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
