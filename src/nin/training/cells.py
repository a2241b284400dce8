"""Under a frozen backbone, each image's cells are computed once. The head then trains on them as on images of bytes."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from nin.console import progress
from nin.data.dataset import Dataset, Images
from nin.data.images.store import Store, gathered
from nin.inference.torch_engine import batch_size
from nin.models.backbone import REACH, FrozenBackbone
from nin.models.model import Model
from nin.models.network import Network
from nin.training.plan import Plan

_MIDDLE = 127.5
_STEPS_A_DEVIATION = _MIDDLE / REACH


class Job(NamedTuple):
    """What `fit` is given."""

    model: Model
    plan: Plan
    dataset: Dataset


def on_cells(whole: Job, device: torch.device, bf16: bool) -> Job:
    """The same job without the backbone. Its model shares the other layers, so training it trains the whole."""
    model, plan, dataset = whole
    spec, backbone = model.card.architecture, model.network.body.backbone
    assert isinstance(backbone, FrozenBackbone)
    channels, size = backbone.output_shape(spec.channels, spec.size)
    if spec.is_linear:  # the mean may then come first
        size = (1, 1)
    head_spec = spec.replace(backbone=None, taps=(), attends=False, cell=None, size=size, channels=channels)
    with torch.random.fork_rng([]):
        head = Model(model.card.replace(architecture=head_spec), Network(head_spec))
    head.network.body = nn.Sequential(
        OrderedDict(item for item in model.network.body.named_children() if item[1] is not backbone)
    )
    for buffer, value in zip(head.preprocess.buffers(), (_MIDDLE, _STEPS_A_DEVIATION), strict=True):
        buffer.fill_(value)

    wanted = {name: images for name, images in dataset.splits.items() if name != "test" or plan.recipe.show_test}
    model.to(device)
    with progress("Backbone", sum(map(len, wanted.values()))) as advance:

        def cells_of(images: Images) -> Iterator[np.ndarray]:
            for pixels in images.batches(batch_size(model.card, device)):
                with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                    cells = backbone(model.prepare(torch.from_numpy(pixels).to(device)))
                if spec.is_linear:
                    cells = cells.mean((2, 3), keepdim=True)
                yield (
                    (cells * _STEPS_A_DEVIATION + _MIDDLE)
                    .round()
                    .clamp(0, 255)
                    .byte()
                    .permute(0, 2, 3, 1)
                    .cpu()
                    .numpy()
                )
                advance(len(pixels))

        splits = {}
        for name, images in wanted.items():
            store = Store(
                gathered(cells_of(images), (len(images), *size, channels)), images.store.facts[images.rows], {}
            )
            rows = np.arange(len(images))
            splits[name] = replace(images, store=store, rows=rows, pictures=images.picture_numbers(), channels=channels)
    return Job(head, plan.replace(card=head.card), replace(dataset, splits=splits, size=size, channels=channels))
