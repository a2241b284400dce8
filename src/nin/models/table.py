"""The named architectures, and a user's own from a TOML file."""

import math
import os
from pathlib import Path
from typing import Any

from nin.errors import InputError, unknown
from nin.models.spec import LINEAR_CLASSES, Architecture, Block, Head, Norm, Pool, Stem
from nin.records import read_toml
from nin.tasks.task import Task


def _classic(name: str, *blocks: tuple[Any, ...], **settings: Any) -> Architecture:
    """Blocks of (window, *widths), with max pooling and dropout between them."""
    *first, (window, *widths) = blocks
    pooled = (Block(window=b[0], widths=b[1:], pool=Pool(), dropout=0.5) for b in first)
    return Architecture(name=name, blocks=(*pooled, Block(window=window, widths=(*widths, "classes"))), **settings)


def _modern(name: str, *blocks: tuple[Any, ...]) -> Architecture:
    """3x3 blocks of (where it halves the maps, *widths) behind a whitening stem, with a linear class layer."""
    *first, last = (Block(window=3, widths=b[1:], pool=b[0] and Pool(window=2, place=b[0])) for b in blocks)
    last = last.replace(widths=(*last.widths, "classes"), linear_output=True)
    return Architecture(
        name=name, blocks=(*first, last), stem=Stem(), norm=Norm(momentum=0.4, learn_scale=False), bias=False
    )


def _maxout(window: int, width: int, padding: int, pool: int, max_norm: float, dropout: float) -> Block:
    pooling = Pool(window=pool, stride=2)
    return Block(
        kind="maxout", window=window, widths=(width,), padding=padding, pool=pooling, max_norm=max_norm, dropout=dropout
    )


_NIN = _classic("nin", (5, 192, 160, 96), (5, 192, 192, 192), (3, 192, 192))

_MODERN = (
    _modern("nin-fast", ("after", 64, 64), (None, 128, 128), ("after", 160, 160), (None, 192, 192), (None, 176, 256)),
    _modern("nin-quick", ("inside", 96, 96), ("after", 192, 192), (None, 208, 208), (None, 160, 256)),
    _modern(
        "nin-best",
        (None, 64, 64),
        ("after", 64, 64),
        (None, 128, 128),
        ("after", 128, 128),
        (None, 192, 192),
        (None, 192, 192),
    ),
    _modern("nin-tiny", ("inside", 32, 48), ("after", 96, 96), (None, 128, 128), (None, 128, 160)),
)

# Each cell of its maps stands for 16 pixels a side, and sees 46.
_DETAIL = Architecture(
    name="nin-detail",
    stem=Stem(window=4, stride=2, components=8),
    blocks=(
        Block(window=3, widths=(32, 32), pool=Pool(window=2, place="inside")),
        Block(window=3, widths=(48, 48), pool=Pool(window=2, place="inside")),
        Block(window=3, widths=(64, 64), pool=Pool(window=2)),
        Block(window=1, widths=(96, 96), dropout=0.3),
        Block(window=1, widths=(96, 96, "classes"), linear_output=True),
    ),
    norm=Norm(momentum=0.4, learn_scale=False),
    bias=False,
    for_detail=True,
    size=(320, 320),
)

AUTO = "auto"
_DINO = "vit_small_patch14_dinov2.lvd142m"  # DINOv2, under Apache-2.0. Its middle layers hold texture, its last objects
_DINO_FOR_OBJECTS = Architecture(
    name=_DINO, backbone=_DINO, taps=(7, 11), attends=True, blocks=(LINEAR_CLASSES,), size=(224, 224)
)
_DINO_FOR_DETAIL = Architecture(
    name=_DINO,
    backbone=_DINO,
    taps=(3, 7),
    blocks=(Block(window=1, widths=(128, "classes"), linear_output=True),),
    size=(378, 378),
)

_TABLE = (
    *_MODERN,
    _DETAIL,
    _NIN,
    _NIN.replace(name="nin-bn", norm=Norm(eps=1e-3, momentum=0.01)),
    _NIN.replace(
        name="nin-caffe", blocks=(_NIN.blocks[0], _NIN.blocks[1].replace(pool=Pool(kind="avg")), _NIN.blocks[2])
    ),
    _classic("nin-mnist", (5, 96, 64, 48), (5, 128, 96, 48), (5, 128, 96), size=(28, 28), channels=1),
    _classic("nin-svhn", (5, 128, 96, 64), (5, 320, 256, 128), (5, 384, 256)),
    Architecture(
        name="nin-imagenet",
        blocks=(
            Block(window=11, stride=4, padding=0, widths=(96, 96, 96), pool=Pool()),
            Block(window=5, widths=(256, 256, 256), pool=Pool()),
            Block(window=3, widths=(384, 384, 384), pool=Pool(), dropout=0.5),
            Block(window=3, widths=(1024, 1024, "classes")),
        ),
        size=(224, 224),
        classes=1000,
    ),
    Architecture(
        name="maxout",
        blocks=(_maxout(8, 96, 4, 4, 0.9, 0.5), _maxout(8, 192, 3, 4, 1.9365, 0.5), _maxout(5, 192, 3, 2, 1.9365, 0)),
        head=Head(kind="dense", hidden=(500,), pieces=5, dropout=0.5, max_norm=1.9),
        input_dropout=0.2,
    ),
    _classic("cnn", (5, 192), (5, 192), (3, 192)),
)

ARCHITECTURES = {architecture.name: architecture for architecture in _TABLE}


def find_architecture(name: str | os.PathLike | Architecture) -> Architecture:
    if isinstance(name, Architecture):
        return name.checked()
    if name in ARCHITECTURES:
        return ARCHITECTURES[str(name)]
    if (path := Path(name)).suffix.lower() == ".toml":
        return Architecture.parse({"name": path.stem} | read_toml(path), f"architecture in {path}")
    raise unknown("architecture", str(name), [*ARCHITECTURES, "FILE.toml"])


def on_backbone(name: str, for_detail: bool = False) -> Architecture:
    """An mlpconv and global average pooling, on the maps of a timm network."""
    if name in (AUTO, _DINO):
        return _DINO_FOR_DETAIL if for_detail else _DINO_FOR_OBJECTS
    block = Block(window=1, widths=(512, "classes"), linear_output=True)
    return Architecture(name=name, backbone=name, blocks=(block,), size=(224, 224)).checked()


def adapted(
    spec: Architecture,
    size: tuple[int, int] | None = None,
    channels: int | None = None,
    classes: int | None = None,
    keep_strides: bool = False,
) -> Architecture:
    """`spec` for other images or classes. Those with a stem also change their strides to suit the size."""
    rescales = spec in _MODERN and not keep_strides
    given = {"size": size, "channels": channels, "classes": classes}
    spec = spec.replace(**{name: value for name, value in given.items() if value is not None}).checked()
    return _rescaled(spec) if rescales else spec


def can_find_things(spec: Architecture) -> bool:
    """Whether its maps can fall below zero, as they must to say that something is absent."""
    return spec.has_maps and spec.blocks[-1].linear_output and not spec.attends


def for_task(spec: Architecture, task: Task) -> Architecture:
    """`spec` with the head that the task needs."""
    if not task.is_presence:
        return spec.replace(head=Head()) if spec.has_maps else spec
    *first, last = spec.blocks
    if not spec.has_maps or last.kind != "mlpconv":
        raise InputError(f"To say what is present, a network must end in an mlpconv's maps, and {spec.name} does not.")
    if spec.attends:
        raise InputError(f"This {spec.name} was made to tell objects apart. For what is present, use --backbone auto.")
    head = Head(kind="odds", blank=task.background)
    return spec.replace(blocks=(*first, last.replace(linear_output=True)), head=head)


def _rescaled(spec: Architecture) -> Architecture:
    """Keep the last maps about as many cells a side as at 32 pixels, so that a cell sees as much of the image."""
    assert spec.stem is not None
    halvings = round(math.log2(math.sqrt(spec.size[0] * spec.size[1]) / 32))
    blocks, stride = list(spec.blocks), 1
    halve = next(block.pool for block in blocks if block.pool)
    for change in range(halvings):  # the stem first, where it saves most; then the stem and the blocks in turn
        free = [i for i, block in enumerate(blocks) if not block.pool]
        if change % 2 == 0 and 2 * stride <= min(8, *spec.size):
            stride *= 2
        elif free:
            blocks[free[0]] = blocks[free[0]].replace(pool=halve)
    for _ in range(-halvings):
        if pooled := [i for i, block in enumerate(blocks) if block.pool]:
            blocks[pooled[0]] = blocks[pooled[0]].replace(pool=None)
    window = min(max(spec.stem.window, stride), *spec.size)
    return spec.replace(blocks=tuple(blocks), stem=spec.stem.replace(window=window, stride=stride))
