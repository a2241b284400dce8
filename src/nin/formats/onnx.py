"""Write a model as ONNX: uint8 NHWC `images` in; `probabilities`, `maps` if it has them, and `embedding` out."""

import base64
import json
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from nin import kernels
from nin.data.images.tones import WHITE
from nin.formats import seal
from nin.layers import MLPConv2d
from nin.models.fold import folded
from nin.models.model import Model

OPSET = 18


class _Probabilities(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits, maps, embedding = self.model.with_embedding(images)
        probabilities = logits.sigmoid() if self.model.card.task.is_multi_label else logits.softmax(1)
        return (probabilities, embedding) if maps is None else (probabilities, maps, embedding)


def write_onnx(model: Model, path: Path) -> None:
    card, spec = model.card, model.card.architecture
    with _quiet(), kernels.plain_modules(), torch.no_grad():
        program = torch.onnx.export(
            _Probabilities(_for_runtimes(folded(model)).cpu()).eval(),
            (torch.zeros(2, *spec.size, spec.channels, dtype=torch.uint8),),
            input_names=["images"],
            output_names=["probabilities", "maps", "embedding"] if spec.has_maps else ["probabilities", "embedding"],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    graph = proto.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # the exporter's stack traces name this machine's files
    for node in graph.node:
        if node.op_type in ("MaxPool", "AveragePool"):
            _pad_in_place_of_ceil(node)
    height, width = spec.size
    mode = {1: "grey (Pillow's L)", 3: "RGB"}.get(spec.channels, f"{spec.channels} channels")
    resize = f"Turn upright, stretch the whole image to {width} wide by {height} high (Pillow's BILINEAR), as {mode}."
    if card.backdrop != WHITE:
        resize += f" Put the grey level {card.backdrop} behind transparency."
    metadata = card.to_metadata() | {
        "classes": json.dumps(card.classes),
        "size": json.dumps(spec.size),
        "resize": resize,
    }
    if card.task.is_presence:
        metadata["thresholds"] = json.dumps([card.task.threshold(i) for i in range(spec.classes)])
    metadata |= {f"seen.{name}": base64.b64encode(keys.tobytes()).decode() for name, keys in _worth_keeping(model)}
    onnx.helper.set_model_props(proto, metadata)
    write_sealed(proto, path)


def _pad_in_place_of_ceil(pool: onnx.NodeProto) -> None:
    """Runtimes disagree on `ceil_mode`. More padding at the far edges gives the same windows, at any size."""
    settings = {setting.name: onnx.helper.get_attribute_value(setting) for setting in pool.attribute}
    if settings.pop("ceil_mode", 0):
        near = settings["pads"][:2]
        sides = zip(near, settings["kernel_shape"], settings["strides"], strict=True)
        settings["pads"] = near + [min(padding + stride - 1, window - 1) for padding, window, stride in sides]
        if pool.op_type == "AveragePool" and not any(near):
            settings["count_include_pad"] = 0
    del pool.attribute[:]
    pool.attribute.extend(onnx.helper.make_attribute(name, value) for name, value in settings.items())


def write_sealed(proto: onnx.ModelProto, path: Path) -> None:
    others = {entry.key: entry.value for entry in proto.metadata_props if entry.key != "checksum"}
    onnx.helper.set_model_props(proto, others | {"checksum": seal.BLANK})
    path.write_bytes(seal.sealed(proto.SerializeToString()))


class _Gelu(nn.Module):
    """In this order, runtimes know it. The exporter's own order crashes OpenCV 5.1."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (torch.erf(x / math.sqrt(2)) + 1) * 0.5


def _for_runtimes(model: Model) -> Model:
    for name, block in list(model.named_modules()):
        if isinstance(block, nn.GELU) and block.approximate == "none":
            model.set_submodule(name, _Gelu())
        # ReLU and max pooling commute. With the ReLU first, runtimes join it to the convolution, and pool in int8.
        if isinstance(block, MLPConv2d) and [type(m) for m in block.children()][1:3] == [nn.MaxPool2d, nn.ReLU]:
            block.pool, block.relu1 = block.relu1, block.pool
    return model


def _worth_keeping(model: Model) -> list[tuple[str, np.ndarray]]:
    """A named set has a test split of its own, and its fingerprints would outweigh a small network."""
    return [] if model.card.training.get("dataset") else list(model.seen.items())


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks a lot, and about nothing that a user can act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
