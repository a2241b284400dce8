"""Run the GPU's kernels on a GPU if there is one, and otherwise on CPU tensors in Triton's interpreter."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch import nn

from nin.devices import full_precision
from nin.kernels.gpu import card as cards
from nin.kernels.gpu import choose
from nin.kernels.gpu.describe import draw_seed
from nin.kernels.gpu.forms import Drop

pytest.importorskip("triton")

from triton.runtime import interpreter

from nin.kernels.gpu.fused import fused_dropout
from nin.kernels.gpu.launch import Launcher

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
INTERPRETED = DEVICE.type == "cpu"
# With so few processors, a program walks over several tiles even of a small batch.
CARD = cards.Card("interpreter", (9, 0), 1, 227 << 10) if INTERPRETED else cards.find_card(DEVICE)
if CARD is None:
    pytest.skip("Triton does not support this GPU", allow_module_level=True)


@contextmanager
def on_the_card():
    """Calls reach the GPU's path, in real float32. Plain dropout takes the kernels' masks, so the two compare."""

    def dropout(self, x):
        if not self.training or self.p == 0:
            return x
        return fused_dropout(x, Drop(self.p, draw_seed(x.device)), Launcher(CARD))

    with pytest.MonkeyPatch.context() as patch, full_precision(torch.device("cuda")):
        patch.setattr(cards, "find_card", lambda device: CARD if device.type == DEVICE.type else None)
        patch.setattr(choose, "_outcomes", {})
        patch.setattr(nn.Dropout, "forward", dropout)
        if INTERPRETED:
            _hurry_the_interpreter(patch)
        yield patch


def _hurry_the_interpreter(patch):
    """Two thirds of its time go on overflow checks that it discards, and on setting itself up anew in every call."""
    call, set_up = interpreter.InterpretedFunction.__call__, set()

    def quick_call(self, *arguments, **options):
        if self.fn.__module__ in set_up:
            return self.rewrite()(*arguments, **options)
        set_up.add(self.fn.__module__)
        return call(self, *arguments, **options)

    patch.setattr(interpreter.InterpretedFunction, "__call__", quick_call)
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def is_fused(y):
    """Whether the kernels made any part of `y`."""
    waiting = [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None:
            if "Fused" in type(node).__name__:
                return True
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


def randomized(network):
    """Weights that keep every layer alive, and batch norms that are far from the identity."""
    torch.manual_seed(0)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
        if isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.weight, 0.5, 0.5)  # some are negative, which reverses a maximum
            nn.init.normal_(module.running_mean, 0, 0.2)
            nn.init.uniform_(module.running_var, 0.5, 1.5)
        if getattr(module, "bias", None) is not None:
            nn.init.normal_(module.bias, 0.1, 0.2)
    return network.to(DEVICE)
