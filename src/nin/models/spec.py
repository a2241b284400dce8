"""What an architecture is."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from nin.errors import InputError
from nin.records import MAX_SIDE, Fraction, Positive, Record, Side
from nin.windows import positions

PATCH = 14  # pixels a side, in the automatic backbone

Width = Annotated[int, Meta(ge=1, le=16384)]
Window = Annotated[int, Meta(ge=1, le=64)]
Padding = Annotated[int, Meta(ge=0, le=64)]
Extra = Annotated[int, Meta(ge=0, le=1)]
Channels = Annotated[int, Meta(ge=1, le=1024)]


def parse_size(size: object) -> tuple[int, int]:
    """(height, width) from 64, "64", "48x64" or (48, 64)."""
    text = "x".join(map(str, size)) if isinstance(size, (tuple, list)) else str(size)
    match = re.fullmatch(r"(\d{1,9})(?:\s*[x,]\s*(\d{1,9}))?", text.strip().lower())
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= min(height, width) <= max(height, width) <= MAX_SIDE:
        raise InputError(f"The size must be N or HxW, with sides from 1 to {MAX_SIDE} pixels, not {text!r}.")
    return height, width


def slide(size: tuple[int, int], window: int, stride: int, padding: int = 0) -> tuple[int, int]:
    """How many positions a convolution's window has."""
    return positions(size[0], window, stride, padding), positions(size[1], window, stride, padding)


class Pool(Record, frozen=True, kw_only=True):
    """An average at the edge divides by the clipped window's size."""

    kind: Literal["max", "avg"] = "max"
    window: Window = 3
    stride: Window = 2
    place: Literal["after", "inside"] = "after"  # "inside" is between an mlpconv's convolution and its 1x1 layers
    ceil: bool = True  # keep a last window that hangs over the edge
    padding: tuple[Padding, Padding] = (0, 0)  # rows and columns; Keras's "same" needs it on odd sizes
    extra: tuple[Extra, Extra] = (0, 0)  # one more row below, or column to the right, in place of `ceil`

    def __post_init__(self) -> None:
        if 2 * max(self.padding) > self.window:
            raise ValueError("pooling takes at most half its window as padding")
        if any(self.extra) and (self.ceil or max(self.padding) + 1 >= self.window):
            raise ValueError("`extra` needs `ceil = false`, and a window that reaches beyond the padding")

    def size_after(self, size: tuple[int, int]) -> tuple[int, int]:
        height = positions(size[0] + self.extra[0], self.window, self.stride, self.padding[0], self.ceil)
        width = positions(size[1] + self.extra[1], self.window, self.stride, self.padding[1], self.ceil)
        return height, width


class Block(Record, frozen=True, kw_only=True):
    """One layer of the paper, with the pooling and the dropout that follow it."""

    window: Window
    # mlpconv: a width per layer. maxout: the outputs. unshared: the hidden units, then the outputs.
    widths: Annotated[tuple[Width | Literal["classes"], ...], Meta(min_length=1, max_length=16)]
    kind: Literal["mlpconv", "maxout", "unshared"] = "mlpconv"
    stride: Window = 1
    padding: Padding | None = None  # window // 2 if not given
    pool: Pool | None = None
    dropout: Fraction = 0.0
    linear_output: bool = False  # mlpconv: no batch norm or ReLU after the last layer
    pieces: Window = 2  # maxout
    max_norm: Positive | None = None  # maxout

    def __post_init__(self) -> None:
        count = {"maxout": 1, "unshared": 2}.get(self.kind)
        if count and len(self.widths) != count:
            raise ValueError(f"a block of kind {self.kind} takes {count} width(s), not {len(self.widths)}")
        if count and (self.linear_output or (self.pool and self.pool.place == "inside")):
            raise ValueError("only an mlpconv block takes `linear_output` or pooling inside")

    def size_before_pool(self, size: tuple[int, int]) -> tuple[int, int]:
        padding = self.window // 2 if self.padding is None else self.padding
        return slide(size, self.window, self.stride, padding)


LINEAR_CLASSES = Block(window=1, widths=("classes",), linear_output=True)


class Norm(Record, frozen=True, kw_only=True):
    """Batch norm before every ReLU of the mlpconv blocks, in PyTorch's terms."""

    eps: Positive = 1e-5
    momentum: Fraction = 0.1
    learn_scale: bool = True


class Stem(Record, frozen=True, kw_only=True):
    """A frozen whitening layer before the first block."""

    window: Window = 2
    stride: Window = 1
    components: Width = 12  # at most; a patch may have fewer values


class Head(Record, frozen=True, kw_only=True):
    kind: Literal["gap", "odds", "dense"] = "gap"  # "odds" averages exp(map), so that a few cells can decide
    blank: Annotated[int, Meta(ge=0)] | None = None  # the class whose map is all zero
    hidden: Annotated[tuple[Width, ...], Meta(max_length=16)] = ()
    dropout: Fraction = 0.0
    pieces: Window = 1
    max_norm: Positive | None = None

    def __post_init__(self) -> None:
        if self.kind != "dense" and (self.hidden or self.dropout or self.pieces != 1 or self.max_norm):
            raise ValueError('global average pooling has no settings; they need `kind = "dense"`')


class Architecture(Record, frozen=True, kw_only=True):
    name: str
    blocks: Annotated[tuple[Block, ...], Meta(min_length=1, max_length=64)]
    head: Head = Head()
    norm: Norm | None = None
    bias: bool = True
    stem: Stem | None = None
    backbone: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.]+\Z")] | None = None  # a timm network before the first block
    taps: Annotated[tuple[Padding, ...], Meta(max_length=8)] = ()  # its inner layers to use, frozen, and not its last
    attends: bool = False  # with `taps`: each cell is weighted by the class token's attention, and carries that token
    cell: Window | None = None  # with `attends`: so many pixels a side are enlarged to fill a patch
    input_dropout: Fraction = 0.0
    for_detail: bool = False  # images keep their pixels, up to as many as `size` has, and its recipe is `detail`
    # The input and the classes that it is built for when none are given.
    size: tuple[Side, Side] = (32, 32)
    channels: Channels = 3
    classes: Annotated[int, Meta(ge=1, le=100_000)] = 10

    def __post_init__(self) -> None:
        if self.has_maps and self.blocks and self.blocks[-1].widths[-1:] != ("classes",):
            raise ValueError('global average pooling needs a map per class: end the last block\'s widths in "classes"')
        if self.taps and not self.backbone:
            raise ValueError("`taps` are for a backbone")
        if self.cell and not self.attends:
            raise ValueError("`cell` goes with `attends`")
        if self.attends and not (self.taps and self.is_linear):
            raise ValueError("`attends` needs `taps`, and after them only a linear class layer and the mean")

    @property
    def pixels(self) -> int:
        """In an image as the network computes on it, which may be enlarged."""
        return self.size[0] * self.size[1] * PATCH**2 // (self.cell or PATCH) ** 2

    @property
    def is_linear(self) -> bool:
        return self.blocks == (LINEAR_CLASSES,) and self.head.kind == "gap"

    @property
    def has_maps(self) -> bool:
        return self.head.kind != "dense"
