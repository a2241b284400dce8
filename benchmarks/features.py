"""Time every feature through the command and through the Python API, beside the stock way of doing the same job.

The command's time includes its start-up, so the ratio compares the stock way with the API. Every call starts from
an empty image cache.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np
import stock
import torch
from common import NIN, run, seconds
from PIL import Image

import nin
from nin.layers import ZCA
from nin.models.table import ARCHITECTURES
from nin.report.page import report_on
from nin.training.recipes import RECIPES

# Images, classes, their (height, width, channels), and the size to train at.
FOLDERS = {
    "grey": (600, 2, (28, 28, 1), None),
    "wide": (400, 10, (120, 360, 3), None),
    "224": (200, 5, (480, 640, 3), 224),
    "1000-classes": (2_000, 1_000, (32, 32, 3), None),
    "20000-images": (20_000, 10, (16, 16, 3), None),
}
EPOCHS = 3
UNSHARED = '[[blocks]]\nkind = "unshared"\nwindow = 3\nwidths = [8, 8]\n[[blocks]]\nwindow = 1\nwidths = ["classes"]\n'

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["start-up", *FOLDERS, "networks", "zca"])
parser.add_argument("--no-commands", action="store_true", help="time the API and the stock way only")
arguments = parser.parse_args()
logging.getLogger("nin").setLevel(logging.ERROR)
rng, names = np.random.default_rng(0), count()


def fresh(suffix=""):
    return root / f"{next(names)}{suffix}"


def once(function):
    os.environ["NIN_CACHE"] = str(fresh())
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def row(name, command, api, peer):
    """`peer` is the stock way, or the seconds that it took."""
    whole = "" if arguments.no_commands or not command else f"{once(lambda: run(*NIN, *command)):.2f}"
    ours, theirs = once(api), once(peer) if callable(peer) else peer
    print(f"| {name} | {whole} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |", flush=True)


def picture(label, shape):
    """Smooth colours with some grain, which compress about as a photo does."""
    coarse = Image.fromarray(rng.integers(200, size=(6, 6, 3), dtype=np.uint8) + np.uint8(label % 5 * 10))
    pixels = np.asarray(coarse.resize(shape[1::-1], Image.Resampling.BICUBIC))
    return (pixels // 16 * 15 + rng.integers(24, size=(*shape[:2], 1), dtype=np.uint8))[..., : shape[2]]


def folder_features(name, images, classes, shape, size):
    folder, out, maps = fresh(), fresh(), fresh()
    paths = [folder / str(i % classes) / f"{i}.jpg" for i in range(images)]
    for i, path in enumerate([*paths, maps / "stock"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(i % classes, shape).squeeze()).save(path, "JPEG", quality=90)
    row(f"{name}: inspect", ["inspect", folder], lambda: nin.inspect(folder), lambda: stock.inspect(folder))

    def spec():
        return nin.load(out).card.architecture

    options = {"epochs": EPOCHS if images < 10_000 else 1, "val": 0, "batch_size": 64} | (
        {"size": size} if size else {}
    )
    flags = [part for key, value in options.items() for part in (f"--{key.replace('_', '-')}", value)]
    row(
        f"{name}: train",
        ["train", folder, "--out", fresh(), *flags],
        lambda: nin.train(folder, out=out, **options),
        lambda: stock.train(spec(), folder, options["epochs"], 64),
    )
    model, trained, some = nin.load(out), spec(), paths[:20]
    classified = once(lambda: stock.classify(trained, folder))
    jobs = {
        "eval": (["eval", out, folder], lambda: model.evaluate(folder), classified),
        "predict": (["predict", out, folder, "--json"], lambda: model.predict(folder), classified),
        "explain": (
            ["explain", out, *some, "--out", maps],
            lambda: [p.overlay().save(maps / f"{i}.png") for i, p in enumerate(model.predict(some))],
            once(lambda: stock.explain(trained, some, maps)),
        ),
        "export": (
            ["export", out, fresh(".onnx")],
            lambda: model.export(fresh(".onnx")),
            once(lambda: stock.export(trained, fresh(".onnx"))),
        ),
    }
    for job, (command, api, theirs) in jobs.items():
        row(f"{name}: {job}", command, api, theirs)
    row(
        f"{name}: eval with its report",
        ["eval", out, folder, "--report", fresh(".html")],
        lambda: report_on(model, model.evaluate(folder), fresh(".html")),
        classified,
    )


def network_features():
    (root / "unshared.toml").write_text(UNSHARED)
    choices = [
        {"recipe": name} for name in RECIPES if not name.startswith("paper-") and name not in ("finetune", "frozen")
    ]
    chosen = {RECIPES[choice["recipe"]].arch for choice in choices}
    choices += [{"arch": name} for name in ARCHITECTURES if name not in chosen] + [{"arch": root / "unshared.toml"}]
    flags = ["--epochs", EPOCHS, "--val", 0, "--batch-size", 64]
    for choice in choices:
        ((option, name),) = choice.items()
        spec = ARCHITECTURES.get(RECIPES[name].arch if option == "recipe" else name, ARCHITECTURES["nin"])
        images = 128 if spec.name in ("maxout", "nin-imagenet") else 384
        data = np.stack([picture(i, (*spec.size, spec.channels)) for i in range(images)]), np.arange(images) % 10
        np.savez(path := fresh(".npz"), x=data[0], y=data[1])
        models = []
        row(
            f"{option} {Path(name).stem}: train",
            ["train", path, "--out", fresh(), f"--{option}", name, *flags],
            lambda d=data, c=choice, m=models: m.append(nin.train(*d, epochs=EPOCHS, val=0, batch_size=64, **c)),
            lambda d=data, c=choice, m=models: (
                m[0].card.preprocessing == "gcn-zca" and stock.zca(d[0]),
                stock.train(
                    m[0].card.architecture, d, EPOCHS, 64, RECIPES[c.get("recipe", "fast")].optimizer == "muon"
                ),
            ),
        )


with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    warm = rng.integers(256, size=(128, 32, 32, 3), dtype=np.uint8), np.arange(128) % 2
    for arch in ("nin-fast", "nin"):  # neither side pays for imports or for compiling
        nin.train(*warm, arch=arch, epochs=1, out=fresh()).export(fresh(".onnx"))
    for label in "ab":
        (root / "warm" / label).mkdir(parents=True)
        Image.fromarray(warm[0][0]).save(root / "warm" / label / "0.jpg")
    once(lambda: nin.inspect(root / "warm"))
    print("| Job | Command, s | API, s | Stock, s | Stock / API |\n| --- | --- | --- | --- | --- |")
    for part in arguments.parts:
        if part == "start-up":
            ours, theirs = (
                seconds(lambda c=c: run(*c)) for c in ([*NIN, "--help"], [sys.executable, "-c", "import torch"])
            )
            print(f"| `--help`, beside `import torch` | {ours:.2f} | | {theirs:.2f} | {theirs / ours:.2f} |")
        elif part == "networks":
            network_features()
        elif part == "zca":
            x = rng.integers(256, size=(20_000, 3, 32, 32), dtype=np.uint8)
            batches = (batch.float() for batch in torch.from_numpy(x).split(1024))
            row("ZCA's fit, 20,000 images", None, lambda b=batches: ZCA((3, 32, 32)).fit(b), lambda x=x: stock.zca(x))
        else:
            folder_features(part, *FOLDERS[part])
