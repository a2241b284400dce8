"""Turn a Keras NIN into a model."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from nin.data.named import NAMED_SETS
from nin.errors import InputError, unknown
from nin.formats.keras_file import Layer, read_keras
from nin.formats.keras_net import KerasNet
from nin.formats.safetensors import save_model
from nin.models.card import Card
from nin.models.model import Model
from nin.models.spec import Architecture, Block, Norm


def import_keras(
    source: str | os.PathLike,
    out: str | os.PathLike,
    *,
    dataset: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    classes: Sequence[str] | None = None,
) -> Path:
    """Convert a Keras NIN to a model file at `out`.

    The network was trained on `(pixels - mean) / std`, with pixels from 0 to 255. A named `dataset` gives the mean,
    the deviation and the classes. A network that begins by scaling its own input needs neither mean nor deviation.
    """
    if dataset is not None and dataset not in NAMED_SETS:
        raise unknown("data set", dataset, NAMED_SETS)
    if Path(out).suffix != ".safetensors":
        raise InputError(f"The imported model is a .safetensors file; {out} is not named so.")
    if Path(out).exists() and Path(source).exists() and Path(out).samefile(source):
        raise InputError(f"{out} is the file to be read. Choose another name for the file to write.")
    try:
        layers, stored_classes = read_keras(Path(source))
        net = KerasNet.of(layers)
        model = _model(net, classes or (NAMED_SETS[dataset].classes if dataset else stored_classes))
    except InputError:
        raise
    except Exception as error:  # HDF5, zip and JSON readers, and settings of the wrong type, raise many kinds
        raise InputError(f"{source} is damaged, or is not a Keras model ({type(error).__name__}: {error}).") from None
    if net.scales_input and mean is None and std is None:
        mean, std = [0], [1]
    elif dataset:
        mean, std = (
            NAMED_SETS[dataset].mean if mean is None else mean,
            NAMED_SETS[dataset].deviation if std is None else std,
        )
    if mean is None or std is None:
        raise InputError(
            "The file does not say how pixels were scaled. Give --dataset, or --mean and --std (for 0..255)."
        )
    if {len(mean), len(std)} - {1, net.channels} or not np.isfinite([*mean, *std]).all() or min(std) <= 0:
        raise InputError(f"--mean and --std take 1 or {net.channels} numbers each, and --std only positive ones.")
    centre, spread = model.preprocess.buffers()
    centre.copy_(torch.from_numpy(np.asarray(mean) - net.offset * np.asarray(std) / net.gain))
    spread.copy_(torch.from_numpy(np.asarray(std) / net.gain))
    save_model(model, Path(out))
    return Path(out)


def _model(net: KerasNet, classes: Sequence[str] | None) -> Model:
    """One that still lacks its mean and deviation."""
    count = net.units[-1].layer.weights[0].shape[3]
    if classes is None or len(classes) != count or len(set(classes)) != count:
        raise InputError(f"The network has {count} classes. Give as many different names, by --classes or --dataset.")
    norms = {
        Norm(eps=unit.norm.config["epsilon"], momentum=round(1 - unit.norm.config["momentum"], 9))
        if unit.norm
        else None
        for unit in net.units
        if unit.relu
    }
    # Batch norm that is not alike before every ReLU is folded into the convolutions.
    norm = norms.pop() if len(norms) == 1 else None
    spec = Architecture(
        name="keras-nin",
        blocks=_blocks(net),
        norm=norm,
        input_dropout=net.input_dropout,
        size=net.input,
        channels=net.channels,
        classes=count,
    ).checked()
    model = Model.create(Card(architecture=spec, classes=tuple(classes), temperature=net.temperature).checked())
    modules = (m for m in model.network.modules() if isinstance(m, (nn.Conv2d, nn.BatchNorm2d)))
    for unit in net.units:
        kernel, *rest = (torch.from_numpy(w) for w in unit.layer.weights)
        weight, bias = kernel.permute(3, 2, 0, 1), rest[0] if rest else torch.zeros(kernel.shape[3])
        statistics = _norm_state(unit.norm) if unit.norm else {}
        if unit.norm and not (norm and unit.relu):
            scale, shift, mean, variance = statistics.values()
            if unit.pool and (unit.pool.place, unit.pool.kind) == ("inside", "max") and (scale < 0).any():
                raise unit.norm.refusal("with a negative scale after max pooling, every layer must have batch norm")
            weight, bias = fuse_conv_bn_weights(weight, bias, mean, variance, unit.norm.config["epsilon"], scale, shift)
        next(modules).load_state_dict({"weight": weight, "bias": bias})
        if norm and unit.relu:
            next(modules).load_state_dict(statistics, strict=False)
    return model


def _blocks(net: KerasNet) -> tuple[Block, ...]:
    blocks: list[Block] = []
    for new in (unit.block for unit in net.units):
        last = blocks[-1] if blocks else None
        if last and _continues(last, new):
            blocks[-1] = last.replace(
                widths=last.widths + new.widths,
                pool=last.pool or new.pool,
                dropout=new.dropout,
                linear_output=new.linear_output,
            )
        else:
            blocks.append(new)
    return (*blocks[:-1], blocks[-1].replace(widths=(*blocks[-1].widths[:-1], "classes")))


def _continues(last: Block, new: Block) -> bool:
    """A 1x1 convolution continues the block before it, unless pooling or dropout has closed that."""
    if (new.window, new.stride, new.padding) != (1, 1, None) or (new.pool and new.pool.place == "inside"):
        return False
    return not (last.dropout or last.linear_output or (last.pool and (new.pool or last.pool.place == "after")))


def _norm_state(layer: Layer) -> dict[str, torch.Tensor]:
    *learnt, mean, variance = (torch.from_numpy(w) for w in layer.weights)
    scale = learnt[0] if layer.config.get("scale", True) else torch.ones_like(mean)
    shift = learnt[-1] if layer.config.get("center", True) else torch.zeros_like(mean)
    return {"weight": scale, "bias": shift, "running_mean": mean, "running_var": variance}
