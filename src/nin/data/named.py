"""The public sets that nin knows by name: where they are, how to tell a copy, and what is safe to do to them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nin.data.listing import Stack


class Host(NamedTuple):
    address: str
    files: dict[str, str]  # SHA-256 by name


@dataclass(frozen=True, kw_only=True)
class NamedSet:
    classes: tuple[str, ...]
    flip: bool  # a mirrored image keeps its class
    address: str
    files: dict[str, str]  # SHA-256 by name
    second_host: Host | None = None
    shape: tuple[int, int, int]
    mean: tuple[float, ...] | None = None  # of the training pixels, by channel
    deviation: tuple[float, ...] | None = None
    pixel_sums: tuple[int, ...] = ()  # of the training and the test images, in whatever order and format


_KERAS = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
_DIGITS = tuple("0123456789")
_CIFAR100 = (
    "apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can "
    "castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin "
    "elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster "
    "man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck "
    "pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk "
    "skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger "
    "tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm "
)

NAMED_SETS = {
    "cifar10": NamedSet(
        classes=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
        flip=True,
        address="https://www.cs.toronto.edu/~kriz/",
        files={"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
        second_host=Host(
            _KERAS, {"cifar-10-python.tar.gz": "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"}
        ),
        shape=(32, 32, 3),
        mean=(125.307, 122.95, 113.865),
        deviation=(62.9932, 62.0887, 66.7048),
        pixel_sums=(18_540_682_003, 3_733_375_634),
    ),
    "cifar100": NamedSet(
        classes=tuple(_CIFAR100.split()),
        flip=True,
        address="https://www.cs.toronto.edu/~kriz/",
        files={"cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"},
        second_host=Host(
            _KERAS, {"cifar-100-python.tar.gz": "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7"}
        ),
        shape=(32, 32, 3),
        mean=(129.304, 124.07, 112.434),
        deviation=(68.17, 65.392, 70.418),
        pixel_sums=(18_729_378_732, 3_755_249_331),
    ),
    "mnist": NamedSet(
        classes=_DIGITS,
        flip=False,
        address="https://ossci-datasets.s3.amazonaws.com/mnist/",
        files={
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
        shape=(28, 28, 1),
        mean=(33.318,),
        deviation=(78.567,),
        pixel_sums=(1_567_298_545, 264_923_200),
    ),
    "fashion-mnist": NamedSet(
        classes=(
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ),
        flip=True,
        address=_KERAS,
        files={
            "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
        shape=(28, 28, 1),
        mean=(72.94,),
        deviation=(90.021,),
        pixel_sums=(3_431_114_169, 573_469_082),
    ),
    "svhn": NamedSet(
        classes=_DIGITS,
        flip=False,
        address="http://ufldl.stanford.edu/housenumbers/",
        files={
            "train_32x32.mat": "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
            "test_32x32.mat": "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
            "extra_32x32.mat": "a133a4beb38a00fcdda90c9489e0c04f900b660ce8a316a5e854838379a71eb3",
        },
        shape=(32, 32, 3),
    ),
}


def recognise(stack: Stack | None) -> str | None:
    """The named set whose training or test images these are."""
    if stack is None or stack.dtype != np.uint8 or stack.shape[0] not in (10_000, 50_000, 60_000):
        return None
    alike = {name: known for name, known in NAMED_SETS.items() if known.shape == stack.shape[1:]}
    total = sum(int(chunk.sum(dtype=np.int64)) for chunk in stack.chunks()) if alike else 0
    return next((name for name, known in alike.items() if total in known.pixel_sums), None)
