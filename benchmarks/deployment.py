"""Our `predict` on an int8 model, beside the classic network in int8 under bare ONNX Runtime and OpenVINO."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
import torch
from common import NIN, run, seconds
from onnxruntime import quantization
from PIL import Image

import nin
from nin import kernels

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a trained nin-tiny")
parser.add_argument("data")
arguments = parser.parse_args()
rng = np.random.default_rng(0)


class Noise(quantization.CalibrationDataReader):
    feed = iter([{"x": rng.standard_normal((8, 3, 32, 32), np.float32)}])

    def get_next(self):
        return next(self.feed, None)


def contenders(folder, pixels):
    """One at a time, so that no idle runtime's threads spin beside the one being timed."""
    x = rng.standard_normal((len(pixels), 3, 32, 32), np.float32)
    yield "nin predict", partial(nin.load(folder / "ours.onnx").predict, pixels)
    yield (
        "the same file, bare ONNX Runtime",
        partial(onnxruntime.InferenceSession(folder / "ours.onnx").run, None, {"images": pixels}),
    )
    yield "classic, ONNX Runtime", partial(onnxruntime.InferenceSession(folder / "int8.onnx").run, None, {"x": x})
    graph = openvino.Core().read_model(folder / "int8.onnx")
    graph.reshape(list(x.shape))
    yield "classic, OpenVINO", partial(openvino.Core().compile_model(graph, "CPU"), x)


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    print(run(*NIN, "export", arguments.model, folder / "ours.onnx", "--int8", "--data", arguments.data)[1], end="")
    with kernels.plain_modules():
        classic, example = nin.create_model("nin").eval(), (torch.zeros(2, 3, 32, 32),)
        torch.onnx.export(
            classic,
            example,
            folder / "float.onnx",
            input_names=["x"],
            dynamic_shapes=({0: "n"},),
            verbose=False,
            external_data=False,
        )
    quantization.quantize_static(
        folder / "float.onnx",
        folder / "int8.onnx",
        Noise(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    for count in (1, 64):
        for name, call in contenders(folder, rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)):
            took = seconds(call, warm_up=10)
            print(f"batch {count}, {name}: {took * 1e3:.3f} ms, {count / took:,.0f} images/s")
    Image.effect_noise((640, 480), 40).convert("RGB").save(folder / "photo.jpg")
    ours = seconds(lambda: run(*NIN, "predict", folder / "ours.onnx", folder / "photo.jpg"))
    print(
        f"nin predict as a process: {ours:.2f} s; "
        f"import torch: {seconds(lambda: run(sys.executable, '-c', 'import torch')):.2f} s"
    )
    print(f"nin --help: {seconds(lambda: run(*NIN, '--help')):.2f} s")
