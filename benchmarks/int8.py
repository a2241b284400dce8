"""What int8 costs some models, and what it gains. TRAIN is what they were trained on, and TEST is other images."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from common import seconds

import nin

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", metavar="TRAIN")
parser.add_argument("test", metavar="TEST")
parser.add_argument("models", nargs="+")
arguments = parser.parse_args()


def rate(model):
    spec = model.card.architecture
    pixels = np.random.default_rng(0).integers(256, size=(32, *spec.size, spec.channels), dtype=np.uint8)
    return len(pixels) / seconds(lambda: model.predict(pixels), at_least=1)


for name in arguments.models:
    with tempfile.TemporaryDirectory() as scratch:
        model, file = nin.load(name, "cpu"), Path(scratch, "int8.onnx")
        began = time.perf_counter()
        try:
            facts = model.export(file, int8=True, data=arguments.train)
        except nin.NinError as error:
            print(f"{name}: {error}", flush=True)
            continue
        took, small = time.perf_counter() - began, nin.load(file)
        before, after = (one.evaluate(arguments.test) for one in (model, small))
        print(
            f"{name}: {before.accuracy:.1%} to {after.accuracy:.1%} on {after.count:,} images, "
            f"{np.mean(before.predicted != after.predicted):.1%} of the answers changed; "
            f"{facts['float_layers']} of {facts['float_layers'] + facts['int8_layers']} layers in float32; "
            f"{file.stat().st_size / 1e6:.1f} MB; {rate(model):,.0f} to {rate(small):,.0f} images/s; {took:.0f} s",
            flush=True,
        )
