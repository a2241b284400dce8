"""What a recipe is."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from nin.data.augment_spec import Augmentation
from nin.data.splits import Holdout
from nin.models.card import Preprocessing
from nin.records import Fraction, NonNegative, Positive, Record

# Points of (part of the run done, value), joined by straight lines. Two points at one place make a step.
Curve = Annotated[tuple[tuple[NonNegative, NonNegative], ...], Meta(min_length=1, max_length=1000)]
BatchSize = Annotated[int, Meta(ge=2, le=1 << 20)]


class Init(Record, frozen=True, kw_only=True):
    """How convolutions and dense layers start. Their biases start at zero, except for the class layer's."""

    kind: Literal["identity", "normal", "uniform"] = "identity"
    # The deviation or the bound, layer by layer; the last serves for the rest.
    scales: Annotated[tuple[Positive, ...], Meta(min_length=1)] = (0.05,)
    class_bias: NonNegative = 0.0  # above zero, it keeps the ReLU before the mean alive; `identity` makes it at least 1


class Recipe(Record, frozen=True, kw_only=True):
    """A field left at None is chosen from the data."""

    name: str
    arch: str
    preprocessing: Preprocessing = "standardize"
    init: Init = Init()
    epochs: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    length: Annotated[float, Meta(gt=0, le=1000)] = 1.0  # times the epochs that are chosen from the data
    images_seen: Annotated[int, Meta(ge=1)] | None = None  # the epochs that are chosen show this many, in 10 to 100
    pixels_seen: Annotated[int, Meta(ge=1)] | None = None  # or fewer images, if they would have more pixels than this
    batch_size: BatchSize | None = None
    usual_batch: BatchSize | None = None  # as `batch_size`, but it shrinks to fit a smaller set
    largest_batch: BatchSize | None = None  # a batch chosen from the data doubles up to this, while epochs stay long

    optimizer: Literal["muon", "sgd", "adam"] = "sgd"  # Muon leaves biases and the class layer to one of the others
    lr: Positive | None = None
    schedule: Curve = ((0, 1), (1, 0))  # times `lr`
    momentum: Curve = ((0, 0.9),)
    nesterov: bool = False
    weight_decay: NonNegative = 0.0  # on weights, never on biases or batch norm
    # Factors on the rate.
    bias_lr: NonNegative = 1.0  # biases and batch norm
    class_lr: NonNegative = 1.0  # the class layer; under a dense head, also the layer that makes the class maps
    conv_lr: NonNegative = 1.0  # all but a dense head
    backbone_lr: NonNegative = 1.0

    precision: Literal["auto", "float32"] = "auto"  # bfloat16, where the hardware has it

    label_smoothing: Fraction = 0.0
    augmentation: Augmentation | None = None
    early_size: Annotated[float, Meta(ge=0.25, le=1)] = 1.0  # of each side, for the first half of the run
    balance: bool | None = False  # draw small classes more often
    settle_norm: bool = False  # measure batch norm's statistics afresh at the end, on unaugmented images

    val: Fraction | None = None
    holdout: Holdout = "stratified"
    calibrate: bool = True
    recall: Annotated[float, Meta(gt=0, le=1)] | None = None  # of what is present, which the thresholds are set to find
    show_test: bool = False  # log test accuracy each epoch, for display only

    def __post_init__(self) -> None:
        for curve in (self.schedule, self.momentum):
            if [place for place, _ in curve] != sorted(place for place, _ in curve):
                raise ValueError("the points of a schedule must be in order")


def value_at(curve: Curve, done: float) -> float:
    places, values = zip(*curve, strict=True)
    return float(np.interp(done + 1e-12, places, values))  # the nudge takes a step's later value
