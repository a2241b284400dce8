"""From an architecture to a module."""

import os
from collections import OrderedDict
from functools import partial

import torch
from torch import Tensor, nn

from nin import kernels, layers
from nin.errors import InputError
from nin.layers.lopsided import LopsidedAvgPool2d, LopsidedMaxPool2d
from nin.models.backbone import AttendingBackbone, Backbone, TappedBackbone
from nin.models.spec import Architecture, Block, Norm, Pool, parse_size, slide
from nin.models.table import adapted, find_architecture

MAX_PARAMETERS = 1_000_000_000


class Network(nn.Module):
    """Preprocessed float NCHW images in, logits out."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        body, channels, size = _body(architecture)
        self.body = nn.Sequential(body)
        head = architecture.head
        self.head: nn.Module = layers.GlobalAveragePooling()
        if head.kind == "odds":
            self.head = layers.GlobalOddsPooling()
        if head.kind == "dense":
            self.head = layers.DenseHead(
                channels * size[0] * size[1],
                architecture.classes,
                head.hidden,
                dropout=head.dropout,
                pieces=head.pieces,
                max_norm=head.max_norm,
            )

    def forward(self, x: Tensor) -> Tensor:
        return kernels.run([*self.body, self.head], x)

    def features(self, x: Tensor) -> Tensor:
        """The last block's output."""
        return kernels.run(list(self.body), x)

    def halves(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """The body's modules before the layer that makes the class maps, and the rest, if it has such a layer."""
        modules: list[nn.Module] = []
        for module in self.body:
            modules += module.children() if isinstance(module, layers.MLPConv2d) else [module]
        if (layer := self.map_layer) is None:
            return modules, []
        place = next(i for i, module in enumerate(modules) if layer in module.modules())
        return modules[:place], modules[place:]

    def confidence_maps(self, x: Tensor) -> Tensor:
        """One map per class, which the head pools into that class's logit."""
        if not self.architecture.has_maps:
            raise InputError(f"{self.architecture.name} has a dense head, so it has no confidence maps.")
        return self.features(x)

    @property
    def class_layer(self) -> nn.Module:
        """The last layer with weights, which has an output per class."""
        return _last_weighted(self)

    @property
    def map_layer(self) -> nn.Module | None:
        """The layer that makes a map per class, if one does. A dense head may follow it."""
        return _last_weighted(self.body) if self.architecture.blocks[-1].widths[-1] == "classes" else None


def _last_weighted(parent: nn.Module) -> nn.Module:
    weighted = (nn.Conv2d, nn.Linear, layers.UnsharedMLPConv2d)
    return [module for module in parent.modules() if isinstance(module, weighted)][-1]


def create_model(
    arch: str | os.PathLike | Architecture = "nin-fast",
    num_classes: int | None = None,
    *,
    in_channels: int | None = None,
    size: int | str | tuple[int, int] | None = None,
) -> Network:
    """An untrained network, by its name, its TOML file or its spec.

    Under global average pooling it takes images of any size; `size` fits `nin-fast`'s strides, or a dense head, to one.
    """
    return build(adapted(find_architecture(arch), None if size is None else parse_size(size), in_channels, num_classes))


def build(architecture: Architecture) -> Network:
    check_size(architecture)
    return Network(architecture)


def check_size(architecture: Architecture) -> None:
    """Refuse a network that is too large, or too deep for its images, before anything is allocated."""
    with torch.device("meta"):
        count = sum(p.numel() for p in Network(architecture).parameters())
    if count > MAX_PARAMETERS:
        raise InputError(f"{architecture.name} would have {count:,} parameters; the limit is {MAX_PARAMETERS:,}.")


def _body(spec: Architecture) -> tuple[OrderedDict[str, nn.Module], int, tuple[int, int]]:
    """The modules before the head, with the channels and the size of their output."""
    body: OrderedDict[str, nn.Module] = OrderedDict()
    channels, size = spec.channels, spec.size
    if spec.input_dropout:
        body["dropout0"] = nn.Dropout(spec.input_dropout)
    if stem := spec.stem:
        components = min(stem.components, channels * stem.window**2)
        body["stem"] = layers.WhiteningStem(channels, components, stem.window, stem.stride)
        channels, size = 2 * components, slide(size, stem.window, stem.stride)
    if spec.backbone:
        if spec.attends:
            backbone: Backbone = AttendingBackbone(spec.backbone, channels, size, spec.taps, spec.cell)
        elif spec.taps:
            backbone = TappedBackbone(spec.backbone, channels, size, spec.taps)
        else:
            backbone = Backbone(spec.backbone, channels)
        body["backbone"] = backbone
        channels, size = backbone.output_shape(channels, size)
    for i, block in enumerate(spec.blocks, 1):
        widths = [spec.classes if width == "classes" else width for width in block.widths]
        body[f"block{i}"] = _block(spec, block, channels, widths)
        if block.pool and block.pool.place == "after":
            body[f"pool{i}"] = _pool(block.pool)
        if block.dropout:
            body[f"dropout{i}"] = nn.Dropout(block.dropout)
        channels, size = widths[-1], block.size_before_pool(size) if min(size) > 0 else size
        if block.pool and min(size) > 0:
            size = block.pool.size_after(size)
        if min(size) < 1:
            raise InputError(
                f"{spec.size[0]}x{spec.size[1]} pixels is too small for {spec.name}: nothing is left after block {i}. "
                "Use a larger size, or nin-fast, which takes any."
            )
    if spec.head.blank is not None:
        body["blank"] = layers.BlankMap(spec.head.blank)
    return body, channels, size


def _block(spec: Architecture, block: Block, channels: int, widths: list[int]) -> nn.Module:
    window = block.window, block.stride, block.padding
    if block.kind == "maxout":
        return layers.MaxoutConv2d(channels, widths[0], *window, pieces=block.pieces, max_norm=block.max_norm)
    if block.kind == "unshared":
        return layers.UnsharedMLPConv2d(channels, widths[1], *window, hidden=widths[0])
    return layers.MLPConv2d(
        channels,
        widths,
        *window,
        bias=spec.bias,
        norm=partial(_norm, spec.norm) if spec.norm else None,
        pool=_pool(block.pool) if block.pool and block.pool.place == "inside" else None,
        linear_output=block.linear_output,
    )


def _norm(spec: Norm, width: int) -> nn.Module:
    norm = nn.BatchNorm2d(width, spec.eps, spec.momentum)
    norm.weight.requires_grad_(spec.learn_scale)
    return norm


def _pool(spec: Pool) -> nn.Module:
    if any(spec.extra):
        lopsided = LopsidedMaxPool2d if spec.kind == "max" else LopsidedAvgPool2d
        return lopsided(spec.window, spec.stride, spec.padding, spec.extra)
    if spec.kind == "max":
        return nn.MaxPool2d(spec.window, spec.stride, spec.padding, ceil_mode=spec.ceil)
    average = kernels.AvgPool2d if any(spec.padding) else nn.AvgPool2d
    return average(spec.window, spec.stride, spec.padding, ceil_mode=spec.ceil, count_include_pad=False)
