"""The named recipes, and a user's own from a TOML file."""

import os
from pathlib import Path

import msgspec

from nin.data.augment_spec import Augmentation
from nin.errors import unknown
from nin.records import read_toml
from nin.training.recipe import Curve, Init, Recipe


def _steps(epochs: int, *levels: tuple[int, float]) -> Curve:
    """A staircase from (first epoch, value) pairs."""
    ends = [epoch for epoch, _ in levels[1:]] + [epochs]
    return tuple(
        (epoch / epochs, value) for (first, value), end in zip(levels, ends, strict=True) for epoch in (first, end)
    )


_FAST = Recipe(
    name="fast",
    arch="nin-fast",
    optimizer="muon",
    momentum=((0, 0.6),),
    nesterov=True,
    label_smoothing=0.2,
    balance=None,
    settle_norm=True,
)

_FINETUNE = Recipe(
    name="finetune",
    arch="nin-fast",
    optimizer="adam",
    lr=0.002,
    backbone_lr=0.4,
    schedule=((0, 0.1), (0.1, 1), (1, 0)),
    label_smoothing=0.1,
    balance=None,
    settle_norm=True,
)

_DETAIL = _FAST.replace(
    name="detail",
    arch="nin-detail",
    images_seen=50_000,
    pixels_seen=2_600_000_000,  # about six minutes on two cores
    usual_batch=16,
    label_smoothing=0.15,
    augmentation=Augmentation(
        alternate_flips=True,
        upend=True,
        shift=0.04,
        whole_pixels=False,
        fill="reflection",
        zoom=0.25,
        stretch=0.2,
        rotate=10,
        light=0.3,
    ),
)

_FROZEN = Recipe(
    name="frozen",
    arch="nin-fast",
    optimizer="adam",
    lr=0.002,
    images_seen=16_000,
    usual_batch=16,
    schedule=((0, 0.1), (0.1, 1), (1, 0)),
    weight_decay=0.5,
    label_smoothing=0.1,
    augmentation=Augmentation(),
    balance=None,
)

_KERAS = Recipe(
    name="keras",
    arch="nin",
    init=Init(kind="normal", scales=(0.01, 0.05)),
    epochs=164,
    batch_size=128,
    lr=0.08,
    schedule=_steps(164, (0, 1), (81, 0.01 / 0.08), (122, 0.001 / 0.08)),
    nesterov=True,
    weight_decay=2e-4,  # the gradient of Keras's L2 penalty of 1e-4
    augmentation=Augmentation(flip=None, shift=0.125),
    val=0.0,
    calibrate=False,
    show_test=True,
)

_PAPER = Recipe(
    name="paper",
    arch="nin-caffe",
    preprocessing="gcn-zca",
    init=Init(kind="normal", scales=(0.05,)),
    epochs=260,
    batch_size=128,
    lr=0.1,
    schedule=_steps(260, (0, 1), (200, 0.1), (230, 0.01)),
    weight_decay=1e-4,
    bias_lr=2.0,
    class_lr=0.1,
    augmentation=Augmentation(),
    val=0.0,
    holdout="last",
)
_LIVE_MAPS = _PAPER.init.replace(class_bias=1.0)  # from zero, class maps may die before the network learns

_TABLE = (
    _FAST,
    _FAST.replace(name="quick", arch="nin-quick", length=0.2),
    _FAST.replace(
        name="sprint", epochs=9, largest_batch=1024, early_size=5 / 8, schedule=((0, 0.8), (1, 0)), bias_lr=0.5
    ),
    _FAST.replace(name="best", arch="nin-best", epochs=200, largest_batch=1024),
    _FAST.replace(name="taught", images_seen=200_000, early_size=3 / 4, balance=False),
    _DETAIL,
    _FINETUNE,
    _FROZEN,
    _FROZEN.replace(name="probe", optimizer="sgd", lr=1e-4, images_seen=2_000, usual_batch=64, weight_decay=0.0),
    _KERAS,
    _KERAS.replace(name="keras-bn", arch="nin-bn"),
    _PAPER,
    _PAPER.replace(name="paper-augmented", augmentation=Augmentation(flip=None, shift=4 / 32)),
    _PAPER.replace(
        name="paper-cifar100",
        arch="nin",
        init=_LIVE_MAPS,  # from the authors' 0.001, 0.01, 0.01 in the first block, it never learns
        lr=0.02,
        weight_decay=5e-4,
        class_lr=1.0,
    ),
    # The authors published no schedule for these two.
    _PAPER.replace(
        name="paper-mnist",
        arch="nin-mnist",
        preprocessing="scale",
        init=_LIVE_MAPS,
        epochs=65,
        lr=0.03,
        val=1 / 6,
    ),
    _PAPER.replace(
        name="paper-svhn", arch="nin-svhn", preprocessing="local-contrast", epochs=26, val=0.01, holdout="svhn"
    ),
    Recipe(
        name="maxout",
        arch="maxout",
        preprocessing="gcn-zca",
        init=Init(kind="uniform", scales=(0.005,)),
        epochs=474,
        batch_size=128,
        lr=0.17,
        conv_lr=0.05,
        schedule=((0, 1), (500 / 474, 0.01)),
        momentum=((0, 0.5), (250 / 474, 0.65)),
        augmentation=Augmentation(flip=None, shift=8 / 32),
        val=0.0,
        holdout="last",
    ),
)

RECIPES = {recipe.name: recipe for recipe in _TABLE}


def find_recipe(name: str | os.PathLike | Recipe, dataset: str | None = None) -> Recipe:
    """`paper` stands for the paper's recipe for the named set at hand. A file may extend a named recipe, its `base`."""
    if isinstance(name, Recipe):
        return name.checked()
    if name in RECIPES:
        return RECIPES.get(f"{name}-{(dataset or '').removeprefix('fashion-')}", RECIPES[str(name)])
    if (path := Path(name)).suffix.lower() != ".toml":
        raise unknown("recipe", str(name), [*RECIPES, "FILE.toml"])
    fields = read_toml(path)
    if (base := str(fields.pop("base", "fast"))) not in RECIPES:
        raise unknown("base recipe", base, RECIPES)
    if str(fields.get("arch")).lower().endswith(".toml"):
        fields["arch"] = str(path.parent / fields["arch"])
    return Recipe.parse(
        msgspec.to_builtins(find_recipe(base, dataset)) | {"name": path.stem} | fields, f"recipe in {path}"
    )
