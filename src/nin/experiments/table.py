"""The paper's experiments, as rows for the one builder and the one loop."""

from dataclasses import dataclass, replace
from typing import Literal

from nin.data.augment_spec import Augmentation
from nin.models.spec import LINEAR_CLASSES, Architecture, Block, Head, Pool
from nin.models.table import ARCHITECTURES
from nin.training.recipe import Init, Recipe
from nin.training.recipes import RECIPES


@dataclass(frozen=True)
class Arm:
    name: str
    recipe: Recipe
    published: float | None = None  # test error, %
    arch: Architecture | None = None  # if not the recipe's


@dataclass(frozen=True)
class Experiment:
    title: str
    data: str  # a named set, or "ring"
    arms: tuple[Arm, ...]
    plot: Literal["curves", "shifts", "regions", "maps"] = "curves"


_PAPER, _NIN, _CNN = RECIPES["paper"], ARCHITECTURES["nin-caffe"], ARCHITECTURES["cnn"]
_GAP = Arm("mlpconv, global average pooling", _PAPER, 10.41)


def _dense(name: str, pooled: Arm, dropout: float, published: float) -> Arm:
    """`pooled` with another head, and nothing else changed."""
    body, head = pooled.arch or ARCHITECTURES[pooled.recipe.arch], Head(kind="dense", dropout=dropout)
    return Arm(name, pooled.recipe, published, body.replace(name=f"{body.name}-dense", head=head))


def _named(name: str, arm: Arm) -> Arm:
    return replace(arm, name=name)


_DENSE = _dense("mlpconv, dense", _GAP, 0, 11.59)
# With no 1x1 layers to damp it, 0.05 throughout gives such large logits that the first steps kill the class maps.
_CNN_START = Init(kind="normal", scales=(0.05, 0.01, 0.01, 0.05), class_bias=1.0)
_LINEAR = Arm("linear convolution, global average pooling", _PAPER.replace(init=_CNN_START), 16.46, _CNN)
# Before a dense head, rectified class maps still die: silence is the quickest way to be rid of dropout's noise.
_UNRECTIFIED = _CNN.replace(blocks=(*_CNN.blocks[:-1], _CNN.blocks[-1].replace(linear_output=True)))
_LINEAR_MAPS = replace(_LINEAR, arch=_UNRECTIFIED)
_NO_DROPOUT = _NIN.replace(name="nin-no-dropout", blocks=tuple(block.replace(dropout=0.0) for block in _NIN.blocks))
_KERAS = Arm("Keras script", RECIPES["keras"])

# For the two small experiments, which the paper did not run.
_ADAM = Recipe(
    name="adam", arch="nin", optimizer="adam", lr=0.003, batch_size=128, augmentation=Augmentation(), val=0.0
)


def _small(kind: Literal["mlpconv", "unshared"]) -> Arm:
    halve = Pool(window=2, stride=2)
    blocks = [Block(kind=kind, window=3, widths=(16, 8), pool=halve)] * 2 + [
        Block(kind=kind, window=3, widths=(16, 16))
    ]
    name = "shared" if kind == "mlpconv" else kind
    return Arm(name, _ADAM.replace(epochs=10, lr=0.01), arch=Architecture(name=name, blocks=(*blocks, LINEAR_CLASSES)))


def _one_feature(name: str, block: Block) -> Arm:
    """The layer has a single output, so the class can only be a threshold on that feature."""
    return Arm(
        name, _ADAM.replace(epochs=40, lr=0.02), arch=Architecture(name=block.kind, blocks=(block, LINEAR_CLASSES))
    )


EXPERIMENTS = {
    "cifar10": Experiment(
        "CIFAR-10, without and with augmentation",
        "cifar10",
        (_named("NIN", _GAP), Arm("NIN, augmented", RECIPES["paper-augmented"], 8.81)),
    ),
    "cifar100": Experiment("CIFAR-100", "cifar100", (Arm("NIN", RECIPES["paper-cifar100"], 35.68),)),
    "svhn": Experiment("Street View House Numbers", "svhn", (Arm("NIN", RECIPES["paper-svhn"], 2.35),)),
    "mnist": Experiment("MNIST", "mnist", (Arm("NIN", RECIPES["paper-mnist"], 0.47),)),
    "dropout": Experiment(
        "Dropout between the mlpconv layers, against none",
        "cifar10",
        (_named("dropout", _GAP), Arm("no dropout", _PAPER, 14.51, _NO_DROPOUT)),
    ),
    "heads": Experiment(
        "Global average pooling against dense heads, on both bodies",
        "cifar10",
        (
            _DENSE,
            _dense("mlpconv, dense with dropout", _GAP, 0.5, 10.88),
            _GAP,
            _dense("linear convolution, dense", _LINEAR_MAPS, 0, 17.56),
            _dense("linear convolution, dense with dropout", _LINEAR_MAPS, 0.5, 15.99),
            _LINEAR,
        ),
    ),
    "layers": Experiment(
        "mlpconv against maxout and linear convolution",
        "cifar10",
        (
            _named("mlpconv", _GAP),
            Arm("maxout", RECIPES["maxout"].replace(augmentation=Augmentation()), 11.68),
            _named("linear convolution", _LINEAR),
        ),
    ),
    "keras": Experiment("The widely copied Keras script", "cifar10", (_KERAS,)),
    "batch-norm": Experiment(
        "Batch norm against none, under the Keras script's recipe",
        "cifar10",
        (_named("no batch norm", _KERAS), Arm("batch norm", RECIPES["keras-bn"])),
    ),
    "unshared": Experiment(
        "Shared against unshared mlpconv, in a small network", "mnist", (_small("mlpconv"), _small("unshared"))
    ),
    "shifts": Experiment(
        "Global average pooling against a dense head, on shifted images", "cifar10", (_GAP, _DENSE), "shifts"
    ),
    "concept": Experiment(
        "One feature of each layer kind, on a concept that is not convex",
        "ring",
        (
            _one_feature("linear convolution", Block(window=1, widths=(1,), linear_output=True)),
            _one_feature("maxout", Block(kind="maxout", window=1, widths=(1,), pieces=16)),
            _one_feature("mlpconv", Block(window=1, widths=(16, 16, 1), linear_output=True)),
        ),
        "regions",
    ),
    "maps": Experiment("The confidence maps' strongest activations", "cifar10", (_named("NIN", _GAP),), "maps"),
}
