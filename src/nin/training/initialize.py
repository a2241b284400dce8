"""A model as it stands before the first step: fitted preprocessing and starting weights."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from nin import layers
from nin.data.dataset import Images
from nin.models.backbone import Backbone, FrozenBackbone
from nin.models.model import Model
from nin.models.network import Network
from nin.training.recipe import Init

_FIT_VALUES = 1 << 22  # at a time
_STANDARDIZE_VALUES = 1 << 28  # in all; CIFAR has fewer
_STEM_VALUES = 1 << 21
_CELL_FIT_IMAGES = 32
_PROBE_IMAGES = 512
_LOGIT_GAP = 5.0


@torch.no_grad()
def initialize(model: Model, init: Init, images: Images, source: Model | None, device: torch.device) -> None:
    """Start from nothing, from a pretrained backbone, or from all that `source` has in common with `model`."""
    start_weights(model.network, init)
    backbone = getattr(model.network.body, "backbone", None)
    if source is not None:
        _inherit(model, source)
    elif isinstance(backbone, Backbone):
        for buffer, values in zip(model.preprocess.buffers(), backbone.load_pretrained(), strict=True):
            buffer.copy_(values)
        if isinstance(backbone, FrozenBackbone):
            model.to(device)
            backbone.fit(map(model.preprocess, _raw(images, _CELL_FIT_IMAGES * images.pixels(slice(1)).size, device)))
    else:
        fit_preprocessing(model.to(device), images, device)
        fit_stem(model, images, device)
        return
    has_features_to_spoil = not model.card.architecture.taps and not model.card.task.is_presence
    if has_features_to_spoil and (source is None or source.card.classes != model.card.classes):
        _fit_class_layer(model.to(device), images, device)


def _fit_class_layer(model: Model, images: Images, device: torch.device) -> None:
    """Solve for a new class layer by ridge regression, so that early gradients do not wreck the features."""
    layer, classes = model.network.class_layer, len(model.card.classes)
    if not (isinstance(layer, nn.Conv2d) and layer.weight.shape[0] == classes and layer.kernel_size == (1, 1)):
        return
    index = np.random.default_rng(0).permutation(len(images))[: max(_PROBE_IMAGES, 4 * classes)]
    means: list[Tensor] = []
    for module in model.modules():
        module.training = isinstance(module, nn.BatchNorm2d)
    with layer.register_forward_pre_hook(lambda _, inputs: means.append(inputs[0].mean((2, 3)).cpu().double())):
        for chosen in np.array_split(index, max(1, len(index) // 32)):
            model(torch.from_numpy(images.pixels(chosen)).to(device))
    features, labels = torch.cat(means), torch.from_numpy(images.labels[index]).long()
    weighted = features.T / torch.bincount(labels)[labels] / classes  # every class counts alike
    ridge = (features.var(0).mean() + 1e-6) * torch.eye(features.shape[1])
    targets = _LOGIT_GAP * (nn.functional.one_hot(labels, classes).double() - 1 / classes)
    layer.weight.copy_(torch.linalg.solve(weighted @ features + ridge, weighted @ targets).T[:, :, None, None])


@torch.no_grad()
def fit_preprocessing(model: Model, images: Images, device: torch.device) -> None:
    if model.card.preprocessing == "standardize":
        (standardize,) = model.preprocess
        standardize.fit(_raw(images, _STANDARDIZE_VALUES, device))  # type: ignore[operator]
    elif model.card.preprocessing == "gcn-zca":
        normalize, whiten = model.preprocess
        whiten.fit(normalize(x) for x in _raw(images, math.inf, device))  # type: ignore[operator]


@torch.no_grad()
def fit_stem(model: Model, images: Images, device: torch.device) -> None:
    if isinstance(stem := getattr(model.network.body, "stem", None), layers.WhiteningStem):
        stem.fit(model.preprocess(torch.cat(list(_raw(images, _STEM_VALUES, device)))))


def _raw(images: Images, most_values: float, device: torch.device) -> Iterator[Tensor]:
    """Float NCHW batches of all the images, or of as many as `most_values` allows, spread evenly."""
    values = images.pixels(slice(1)).size
    count = int(max(1, min(len(images), most_values / values)))
    chosen = images.take(np.linspace(0, len(images) - 1, count).round().astype(int))
    for pixels in chosen.batches(max(1, _FIT_VALUES // values)):
        yield torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2).float()


@torch.no_grad()
def start_weights(network: Network, init: Init) -> None:
    own = [
        module
        for name, module in network.named_modules()
        if isinstance(module, (nn.Conv2d, nn.Linear)) and module.weight.requires_grad and ".backbone." not in name
    ]
    for i, module in enumerate(own):
        scale = init.scales[min(i, len(init.scales) - 1)]
        if module.bias is not None:
            module.bias.fill_(init.class_bias if module is network.class_layer else 0)
        if init.kind == "normal":
            module.weight.normal_(0, scale)
        elif init.kind == "uniform":
            module.weight.uniform_(-scale, scale)
        elif module is network.class_layer:
            if module.bias is not None:  # well above zero, where a ReLU after it cannot die
                module.bias.clamp_(min=1 if network.architecture.head.kind != "odds" else 0)
        elif network.architecture.norm and isinstance(module, nn.Conv2d):  # pass on what comes in, add random filters
            nn.init.dirac_(module.weight[: module.in_channels])
            module.weight.mul_(module.out_channels**0.5 / module.weight.norm())
        elif network.architecture.backbone and module.weight.shape[0] == module.weight.shape[1]:
            nn.init.dirac_(module.weight)
        else:  # without batch norm, the scale has to be right from the start
            rectified = network.architecture.blocks[0].kind != "maxout"
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu" if rectified else "linear")


def _inherit(model: Model, source: Model) -> None:
    """A tensor whose shape depends on the classes is kept only if the classes are the same."""
    state = source.state_dict()
    if source.card.classes != model.card.classes:
        with torch.device("meta"):
            spec = source.card.architecture
            other = Network(spec.replace(classes=spec.classes + 1)).state_dict(prefix="network.")
        state = {name: t for name, t in state.items() if name not in other or other[name].shape == t.shape}
    model.load_state_dict(state, strict=False)
