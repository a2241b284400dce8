"""Turn a Keras NIN into a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from nin.data.named import NAMED_SETS
from nin.errors import InputError, unknown
from nin.formats.keras_file import Layer, read_keras
from nin.formats.safetensors import save_model
from nin.models.card import Card
from nin.models.model import Model
from nin.models.spec import Architecture, Block, Norm, Pool, slide

_NOT_AT_INFERENCE = ("InputLayer", "RandomFlip", "RandomTranslation", "RandomRotation", "RandomZoom", "RandomContrast")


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
    try:
        layers, stored_classes = read_keras(Path(source))
        net = _Net.of(layers)
        model = net.model(classes or (NAMED_SETS[dataset].classes if dataset else stored_classes))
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


@dataclass
class _Unit:
    """A convolution, and what follows it up to the next."""

    layer: Layer
    padding: int
    norm: Layer | None = None
    relu: bool = False
    pool: Pool | None = None
    dropout: float = 0.0

    @property
    def block(self) -> Block:
        kernel = self.layer.weights[0]
        stride = _square(self.layer, "strides")
        return Block(
            window=len(kernel),
            widths=(kernel.shape[3],),
            stride=stride,
            padding=None if self.padding == len(kernel) // 2 else self.padding,
            pool=self.pool,
            dropout=self.dropout,
            linear_output=not self.relu,
        )


@dataclass
class _Net:
    input: tuple[int, int]
    channels: int
    size: tuple[int, int]  # of the maps so far
    units: list[_Unit] = field(default_factory=list)
    gain: np.ndarray = field(default_factory=lambda: np.ones(1))  # the network's own `x * gain + offset`
    offset: np.ndarray = field(default_factory=lambda: np.zeros(1))
    scales_input: bool = False
    input_dropout: float = 0.0
    padding: int = 0  # zeros that wait for the next convolution
    averaged: bool = False
    temperature: float = 1.0

    @classmethod
    def of(cls, layers: list[Layer]) -> "_Net":
        first = layers[0].config
        _, height, width, channels = first.get("batch_shape") or first["batch_input_shape"]
        if not (height and width and channels):
            raise InputError("The network's input has no fixed size. Build it on one, as `keras.Input((32, 32, 3))`.")
        net = cls((height, width), channels, (height, width))
        for layer in layers:
            if layer.config.get("data_format") == "channels_first":
                raise layer.refusal("only channels-last networks are read")
            if net.padding and layer.kind != "Conv2D":
                raise layer.refusal("only a convolution may follow ZeroPadding2D")
            if layer.kind not in _NOT_AT_INFERENCE:
                (net._after_mean if net.averaged else net._before_mean)(layer)
        if not net.averaged:
            raise InputError("The network does not end in global average pooling, so it is not a NIN.")
        return net

    def _before_mean(self, layer: Layer) -> None:
        kind, config, unit = layer.kind, layer.config, self.units[-1] if self.units else None
        if kind == "Conv2D":
            self._convolve(layer)
        elif kind == "ZeroPadding2D" and len(sides := set(np.ravel(config["padding"]))) == 1:
            self.padding = int(sides.pop())
        elif kind == "Dropout" and unit:
            unit.dropout = config["rate"]
        elif kind == "Dropout":
            self.input_dropout = config["rate"]
        elif kind in ("Rescaling", "Normalization") and not unit:
            self._scale(layer)
        elif not unit:
            raise layer.refusal()
        elif kind == "BatchNormalization":
            if unit.relu or unit.norm or np.ravel(config.get("axis", -1)).tolist() not in ([-1], [3]):
                raise layer.refusal("batch norm must be over channels, between a convolution and its ReLU")
            unit.norm = layer
        elif kind in ("Activation", "ReLU"):
            self._activate(layer)
        elif kind in ("MaxPooling2D", "AveragePooling2D"):
            self._pool(layer, unit)
        elif kind == "GlobalAveragePooling2D":
            self.averaged = True
        else:
            raise layer.refusal()

    def _after_mean(self, layer: Layer) -> None:
        config = layer.config
        if layer.kind == "Rescaling" and not config.get("offset"):
            self.temperature /= config["scale"]
        elif layer.kind not in ("Softmax", "Flatten", "Reshape") and (layer.kind, config.get("activation")) != (
            "Activation",
            "softmax",
        ):
            raise layer.refusal("only a softmax may follow global average pooling")

    def _scale(self, layer: Layer) -> None:
        config = layer.config
        if layer.kind == "Rescaling":
            gain, offset = np.ravel(config["scale"]), np.ravel(config.get("offset", 0))
        elif config.get("invert"):
            raise layer.refusal("it is inverted")
        else:
            mean, variance = layer.weights[:2] or (config["mean"], config["variance"])
            gain = 1 / np.maximum(np.sqrt(np.ravel(variance)), 1e-7)
            offset = -np.ravel(mean) * gain
        if {len(gain), len(offset)} - {1, self.channels}:
            raise layer.refusal("it must scale by channel")
        self.gain, self.offset, self.scales_input = self.gain * gain, self.offset * gain + offset, True

    def _convolve(self, layer: Layer) -> None:
        window, stride = _square(layer, "kernel_size"), _square(layer, "strides")
        if _square(layer, "dilation_rate") != 1 or layer.config.get("groups", 1) != 1:
            raise layer.refusal("dilated and grouped convolutions are not read")
        padding, self.padding = self.padding, 0
        if layer.config.get("padding") == "same":
            (top, left), size = _same(self.size, window, stride)
            if padding or top != left or slide(self.size, window, stride, top) != size:
                raise layer.refusal('its "same" padding is wider on one side than on the other')
            padding = top
        self.size = slide(self.size, window, stride, padding)
        self.units.append(_Unit(layer, padding))
        self._activate(layer)

    def _activate(self, layer: Layer) -> None:
        config = layer.config
        name = "relu" if layer.kind == "ReLU" else config.get("activation", "linear")
        if name not in ("relu", "linear") or any(
            config.get(key) for key in ("max_value", "negative_slope", "threshold")
        ):
            raise layer.refusal(f"its activation, {name}, is not a plain ReLU")
        self.units[-1].relu |= name == "relu"

    def _pool(self, layer: Layer, unit: _Unit) -> None:
        window, stride = _square(layer, "pool_size"), _square(layer, "strides")
        kind: Any = "max" if layer.kind == "MaxPooling2D" else "avg"
        if kind == "avg" and self.size == (window, window) and layer.config.get("padding") != "same":
            self.averaged = True  # the older way to write global average pooling
            return
        if unit.pool or (unit.norm and not unit.relu):
            raise layer.refusal("pooling must come straight after a convolution, or after its ReLU")
        same = layer.config.get("padding") == "same"
        padding = _same(self.size, window, stride)[0] if same else (0, 0)
        place: Any = "after" if unit.relu else "inside"
        unit.pool = Pool(kind=kind, window=window, stride=stride, ceil=same, padding=padding, place=place)
        self.size = unit.pool.size_after(self.size)

    def model(self, classes: Sequence[str] | None) -> Model:
        """One that still lacks its mean and deviation."""
        count = self.units[-1].layer.weights[0].shape[3]
        if classes is None or len(classes) != count or len(set(classes)) != count:
            raise InputError(
                f"The network has {count} classes. Give as many different names, by --classes or --dataset."
            )
        norms = {
            Norm(eps=unit.norm.config["epsilon"], momentum=round(1 - unit.norm.config["momentum"], 9))
            if unit.norm
            else None
            for unit in self.units
            if unit.relu
        }
        # Batch norm that is not alike before every ReLU is folded into the convolutions.
        norm = norms.pop() if len(norms) == 1 else None
        spec = Architecture(
            name="keras-nin",
            blocks=self._blocks(),
            norm=norm,
            input_dropout=self.input_dropout,
            size=self.input,
            channels=self.channels,
            classes=count,
        ).checked()
        model = Model.create(Card(architecture=spec, classes=tuple(classes), temperature=self.temperature).checked())
        modules = (m for m in model.network.modules() if isinstance(m, (nn.Conv2d, nn.BatchNorm2d)))
        for unit in self.units:
            kernel, *rest = (torch.from_numpy(w) for w in unit.layer.weights)
            weight, bias = kernel.permute(3, 2, 0, 1), rest[0] if rest else torch.zeros(kernel.shape[3])
            statistics = _norm_state(unit.norm) if unit.norm else {}
            if unit.norm and not (norm and unit.relu):
                scale, shift, mean, variance = statistics.values()
                if unit.pool and (unit.pool.place, unit.pool.kind) == ("inside", "max") and (scale < 0).any():
                    raise unit.norm.refusal("with a negative scale after max pooling, every layer must have batch norm")
                weight, bias = fuse_conv_bn_weights(
                    weight, bias, mean, variance, unit.norm.config["epsilon"], scale, shift
                )
            next(modules).load_state_dict({"weight": weight, "bias": bias})
            if norm and unit.relu:
                next(modules).load_state_dict(statistics, strict=False)
        return model

    def _blocks(self) -> tuple[Block, ...]:
        """A 1x1 convolution continues the block before it, unless pooling or dropout has closed that."""
        blocks: list[Block] = []
        for new in (unit.block for unit in self.units):
            last = blocks[-1] if blocks else None
            continues = (new.window, new.stride, new.padding) == (1, 1, None) and not (
                new.pool and new.pool.place == "inside"
            )
            if (
                last
                and continues
                and not (last.dropout or last.linear_output or (last.pool and (new.pool or last.pool.place == "after")))
            ):
                blocks[-1] = last.replace(
                    widths=last.widths + new.widths,
                    pool=last.pool or new.pool,
                    dropout=new.dropout,
                    linear_output=new.linear_output,
                )
            else:
                blocks.append(new)
        return (*blocks[:-1], blocks[-1].replace(widths=(*blocks[-1].widths[:-1], "classes")))


def _norm_state(layer: Layer) -> dict[str, torch.Tensor]:
    *learnt, mean, variance = (torch.from_numpy(w) for w in layer.weights)
    scale = learnt[0] if layer.config.get("scale", True) else torch.ones_like(mean)
    shift = learnt[-1] if layer.config.get("center", True) else torch.zeros_like(mean)
    return {"weight": scale, "bias": shift, "running_mean": mean, "running_var": variance}


def _square(layer: Layer, key: str) -> int:
    values = set(np.ravel(layer.config.get(key, 1)).tolist())
    if len(values) != 1:
        raise layer.refusal(f"its {key} is not the same down and across")
    return values.pop()


def _same(size: tuple[int, int], window: int, stride: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """What Keras's "same" adds above and to the left, and the size that it gives."""
    rows, columns = (-(-side // stride) for side in size)
    top, left = (max(0, (n - 1) * stride + window - side) // 2 for n, side in zip((rows, columns), size, strict=True))
    return (top, left), (rows, columns)
