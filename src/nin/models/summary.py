"""Run a network on no images to learn its layers' shapes and costs, and where its map cells lie."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nin.layers import UnsharedMLPConv2d
from nin.models.backbone import FrozenBackbone
from nin.models.card import Grid
from nin.models.network import Network

_WINDOWED = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, UnsharedMLPConv2d)


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    output: tuple[int, ...]
    parameters: int
    macs: int


@dataclass(frozen=True)
class Summary:
    architecture: str
    input: tuple[int, int, int]
    parameters: int  # frozen ones too; not batch norm's running statistics
    trainable: int
    macs: int  # multiply-adds of the convolutions and dense layers, for one image
    layers: list[Layer]


def summarize(network: Network) -> Summary:
    rows = []

    def record(name: str, module: nn.Module, x: Tensor, y: Tensor) -> None:
        own = dict(module.named_parameters())
        multiplies = isinstance(module, (nn.Conv2d, nn.Linear, UnsharedMLPConv2d))
        weights = sum(p.numel() for key, p in own.items() if multiplies and key.endswith("weight"))
        positions = (y.shape[1:-1] if isinstance(module, nn.Linear) else y.shape[2:]).numel()
        count = sum(p.numel() for p in own.values())
        rows.append(Layer(name.removeprefix("body."), _kind(module), tuple(y.shape[1:]), count, weights * positions))

    _trace(network, record)
    spec, parameters = network.architecture, list(network.parameters())
    return Summary(
        architecture=spec.name,
        input=(spec.channels, *spec.size),
        parameters=sum(p.numel() for p in parameters),
        trainable=sum(p.numel() for p in parameters if p.requires_grad),
        macs=sum(row.macs for row in rows),
        layers=rows,
    )


def find_grid(network: Network) -> Grid:
    """Follow the centre of the first cell's receptive field down the main path."""
    if isinstance(backbone := getattr(network.body, "backbone", None), FrozenBackbone):  # a patch may see them all
        return Grid(offset=(backbone.patch / 2,) * 2, stride=backbone.patch, field=2 * max(network.architecture.size))
    offset, stride, field, size = np.array([0.5, 0.5]), 1, 1, None

    def follow(name: str, module: nn.Module, x: Tensor, y: Tensor) -> None:
        nonlocal offset, stride, field, size
        # A layer whose input has another size than the last output is on a backbone's side branch.
        if isinstance(module, _WINDOWED) and size in (None, x.shape[2:]):
            step, padding = _first(module.stride), np.array(module.padding)
            reach = (_first(module.kernel_size) - 1) * _first(getattr(module, "dilation", 1))
            if type(module).__name__.endswith("Same"):  # timm's TensorFlow-style layers pad as they run
                padding = ((np.array(y.shape[2:]) - 1) * step + reach + 1 - x.shape[2:]).clip(min=0) // 2
            offset, field = offset + (reach / 2 - padding) * stride, field + reach * stride
            stride, size = stride * step, y.shape[2:]

    _trace(network, follow)
    return Grid(offset=(float(offset[0]), float(offset[1])), stride=stride, field=field)


def _trace(network: Network, visit: Callable[[str, nn.Module, Tensor, Tensor], None]) -> None:
    def hook(name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
        visit(name, module, inputs[0], output)

    leaves = [(name, m) for name, m in network.named_modules() if not list(m.children()) and type(m) is not nn.Identity]
    handles = [module.register_forward_hook(partial(hook, name)) for name, module in leaves]
    spec, modes = network.architecture, [(module, module.training) for module in network.modules()]
    try:
        with torch.no_grad():  # timm's networks need an image to run on
            network.eval()(next(network.parameters()).new_zeros(int(bool(spec.backbone)), spec.channels, *spec.size))
    finally:
        for handle in handles:
            handle.remove()
        for module, mode in modes:
            module.training = mode


def _first(value: Any) -> int:
    return value if isinstance(value, int) else value[0]


def _kind(module: nn.Module) -> str:
    kind = type(module).__name__
    if isinstance(module, _WINDOWED):
        window, stride = _first(module.kernel_size), _first(module.stride)
        return f"{kind} {window}x{window}" + f" /{stride}" * (stride > 1)
    return f"{kind} {module.p:g}" if isinstance(module, nn.Dropout) else kind
