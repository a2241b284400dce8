"""Simplify a trained network for inference."""

import copy

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from nin.layers import MLPConv2d
from nin.models.model import Model


@torch.no_grad()
def folded(model: Model) -> Model:
    """A frozen copy in which each mlpconv's batch norms are part of the convolutions before them."""
    model = copy.deepcopy(model).eval()
    for block in [module for module in model.modules() if isinstance(module, MLPConv2d)]:
        for name, norm in list(block.named_children()):
            if not isinstance(norm, nn.BatchNorm2d):
                continue
            # Max pooling between the two lets only a scale that keeps the order of values pass through it.
            if name == "norm1" and isinstance(getattr(block, "pool", None), nn.MaxPool2d) and (norm.weight < 0).any():
                continue
            conv_name = name.replace("norm", "conv")
            setattr(block, conv_name, fuse_conv_bn_eval(getattr(block, conv_name), norm))
            delattr(block, name)
    return model.requires_grad_(False)
