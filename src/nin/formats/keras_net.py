"""Read a chain of Keras layers as a NIN, and refuse by name any layer that does not fit one."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nin.errors import InputError
from nin.formats.keras_file import Layer
from nin.models.spec import Block, Pool, slide

_NOT_AT_INFERENCE = ("InputLayer", "RandomFlip", "RandomTranslation", "RandomRotation", "RandomZoom", "RandomContrast")


@dataclass
class Unit:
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
class KerasNet:
    input: tuple[int, int]
    channels: int
    size: tuple[int, int]  # of the maps so far
    units: list[Unit] = field(default_factory=list)
    gain: np.ndarray = field(default_factory=lambda: np.ones(1))  # the network's own `x * gain + offset`
    offset: np.ndarray = field(default_factory=lambda: np.zeros(1))
    scales_input: bool = False
    input_dropout: float = 0.0
    padding: int = 0  # zeros that wait for the next convolution
    averaged: bool = False
    temperature: float = 1.0

    @classmethod
    def of(cls, layers: list[Layer]) -> "KerasNet":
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
        softmax = layer.kind == "Activation" and config.get("activation") == "softmax"
        if layer.kind == "Rescaling" and not config.get("offset"):
            self.temperature /= config["scale"]
        elif layer.kind not in ("Softmax", "Flatten", "Reshape") and not softmax:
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
        self.units.append(Unit(layer, padding))
        self._activate(layer)

    def _activate(self, layer: Layer) -> None:
        config = layer.config
        name = "relu" if layer.kind == "ReLU" else config.get("activation", "linear")
        if name not in ("relu", "linear") or any(
            config.get(key) for key in ("max_value", "negative_slope", "threshold")
        ):
            raise layer.refusal(f"its activation, {name}, is not a plain ReLU")
        self.units[-1].relu |= name == "relu"

    def _pool(self, layer: Layer, unit: Unit) -> None:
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
        if same and unit.pool.size_after(self.size) != _same(self.size, window, stride)[1]:
            unit.pool = unit.pool.replace(ceil=False, extra=_extra(self.size, window, stride))
        self.size = unit.pool.size_after(self.size)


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


def _extra(size: tuple[int, int], window: int, stride: int) -> tuple[int, int]:
    """How much more "same" adds below and to the right."""
    after = _same(size, window, stride)[1]
    rows, columns = (max(0, (n - 1) * stride + window - side) % 2 for n, side in zip(after, size, strict=True))
    return rows, columns
