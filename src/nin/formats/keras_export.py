"""Write a model as a Keras `.h5` file that takes 0 to 255 pixels and gives probabilities. Keras is not needed."""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor, nn

from nin.errors import InputError
from nin.files import replacing
from nin.models.model import Model
from nin.models.summary import summarize

KerasLayer = tuple[str, dict[str, Any], dict[str, Tensor]]  # its class, settings and weights


def write_keras(model: Model, path: Path) -> None:
    spec = model.card.architecture
    layers = [("InputLayer", {"batch_input_shape": [None, *spec.size, spec.channels]}, {}), *_layers(model)]
    names = [f"{kind.lower()}_{i}" for i, (kind, _, _) in enumerate(layers)]
    configs = [{"class_name": k, "config": {"name": name, **c}} for name, (k, c, _) in zip(names, layers, strict=True)]
    with replacing(path) as temporary, h5py.File(temporary, "w") as file:
        file.attrs["model_config"] = json.dumps(
            {"class_name": "Sequential", "config": {"name": "nin", "layers": configs}}
        )
        file.attrs["nin_classes"] = json.dumps(model.card.classes)
        root = file.create_group("model_weights")
        root.attrs["layer_names"] = names[1:]
        for holder in (file, root):
            holder.attrs.update(
                keras_version="2.15.0", backend="tensorflow"
            )  # the dialect that Keras 2 and 3 both read
        for name, (_, _, weights) in zip(names[1:], layers[1:], strict=True):
            group = root.create_group(name)
            group.attrs["weight_names"] = [f"{name}/{key}:0" for key in weights]
            for key, tensor in weights.items():
                group[f"{name}/{key}:0"] = np.ascontiguousarray(tensor.detach().cpu().numpy())


def _refusal(part: str) -> InputError:
    return InputError(f"Keras's own layers cannot express {part}. Export to .onnx instead.")


def _layers(model: Model) -> list[KerasLayer]:
    card, spec = model.card, model.card.architecture
    if card.preprocessing in ("gcn-zca", "local-contrast"):
        raise _refusal("GCN and ZCA" if card.preprocessing == "gcn-zca" else "local contrast normalisation")
    if card.task.is_presence:
        raise _refusal("the pooling of a model for what is present")
    if spec.backbone:
        raise _refusal(f"the timm backbone {spec.backbone}")
    for kind in {block.kind for block in spec.blocks} - {"mlpconv"} or ["maxout"] * (spec.head.pieces > 1):
        raise _refusal(f"{kind} layers")

    mean, deviation = model.preprocess.buffers()
    layers: list[KerasLayer] = [
        ("Normalization", {"axis": -1, "mean": mean.tolist(), "variance": (deviation**2).tolist()}, {})
    ]
    shape: tuple[int, ...] = (spec.channels, *spec.size)
    for row in summarize(model.network).layers:
        if not row.name.startswith("head"):
            layers += _translated(model.network.body.get_submodule(row.name), shape[1:], row.output[1:])
            shape = row.output
    if spec.has_maps:
        layers.append(("GlobalAveragePooling2D", {}, {}))
    else:
        layers += [("Permute", {"dims": [3, 1, 2]}, {}), ("Flatten", {}, {})]
        for dense in (m for m in model.network.head.modules() if isinstance(m, nn.Linear)):
            activation = "linear" if dense is model.network.class_layer else "relu"
            layers += [("Dropout", {"rate": spec.head.dropout}, {})] * bool(spec.head.dropout)
            layers.append(
                (
                    "Dense",
                    {"units": dense.out_features, "activation": activation},
                    {"kernel": dense.weight.T, "bias": dense.bias},
                )
            )
    layers += [("Rescaling", {"scale": 1 / card.temperature, "offset": 0.0}, {})] * (card.temperature != 1)
    return [*layers, ("Activation", {"activation": "softmax"}, {})]


def _translated(module: Any, before: tuple[int, ...], after: tuple[int, ...]) -> list[KerasLayer]:
    if isinstance(module, nn.Conv2d):
        padding = int(module.padding[0])
        same = module.stride[0] == 1 and 2 * padding + 1 == module.kernel_size[0]
        settings = {"filters": module.out_channels, "kernel_size": module.kernel_size, "strides": module.stride}
        settings |= {"padding": "same" if same else "valid", "use_bias": module.bias is not None}
        weights = {"kernel": module.weight.permute(2, 3, 1, 0)} | ({} if module.bias is None else {"bias": module.bias})
        padded: list[KerasLayer] = [("ZeroPadding2D", {"padding": padding}, {})] if padding and not same else []
        return [*padded, ("Conv2D", settings, weights)]
    if isinstance(module, nn.BatchNorm2d):
        tensors: list[Any] = [module.weight, module.bias, module.running_mean, module.running_var]
        weights = dict(zip(("gamma", "beta", "moving_mean", "moving_variance"), tensors, strict=True))
        return [("BatchNormalization", {"epsilon": module.eps, "momentum": 1 - (module.momentum or 0)}, weights)]
    if isinstance(module, nn.Dropout):
        return [("Dropout", {"rate": module.p}, {})]
    if isinstance(module, nn.ReLU):
        return [("Activation", {"activation": "relu"}, {})]
    return _pooling(module, torch.tensor(before), torch.tensor(after))


def _pooling(pool: Any, before: Tensor, after: Tensor) -> list[KerasLayer]:
    """Keras has no ceil mode. Its "valid" or "same" does as well wherever the windows start at the same places."""
    window, stride, padding = pool.kernel_size, pool.stride, torch.tensor(pool.padding)
    kind = "MaxPooling2D" if isinstance(pool, nn.MaxPool2d) else "AveragePooling2D"

    def along(size: list[int], strides: list[int], mode: str) -> KerasLayer:
        return kind, {"pool_size": size, "strides": strides, "padding": mode}, {}

    same_size = -(-before // stride)
    is_valid = (padding == 0) & (after == (before - window) // stride + 1)
    is_same = (after == same_size) & (padding == ((same_size - 1) * stride + window - before).clamp(min=0) // 2)
    if is_valid.all() or is_same.all():
        return [along([window] * 2, [stride] * 2, "valid" if is_valid.all() else "same")]
    if not (is_valid | is_same).all():
        raise _refusal(f"{window}x{window} ceil-mode pooling of {before[0]}x{before[1]} maps")
    rows, columns = ("valid" if valid else "same" for valid in is_valid)
    return [along([window, 1], [stride, 1], rows), along([1, window], [1, stride], columns)]
