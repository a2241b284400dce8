"""Convolutions that are left to cuDNN: wide windows and very wide layers, whose cost is arithmetic and not memory."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nin.kernels.gpu.forms import Step, Window
from nin.kernels.gpu.norm import plain_flow
from nin.kernels.gpu.tape import Flow, Tape


def convolve(x: Tensor, step: Step, tape: Tape) -> Tensor:
    """The product alone. Its reader adds the bias."""
    assert step.form.conv is not None
    window = step.form.conv.window
    x = x.to(tape.dtype)
    filters = step.filters.to(tape.dtype, memory_format=torch.channels_last)
    tape.record(Convolved(step.place, x, filters, window))
    product = F.conv2d(x, filters, None, window.stride, window.padding).contiguous(memory_format=torch.channels_last)
    tape.launcher.made(step.place, product, rectified=False)
    return product


class Convolved(NamedTuple):
    place: int
    x: Tensor
    filters: Tensor
    window: Window

    def backward(self, flow: Flow, tape: Tape) -> Flow:
        wants_input = tape.flows_before(self.place)
        wants_filters = (self.place, "filters") in tape.wanted
        by_input, by_filters, _ = torch.ops.aten.convolution_backward(
            grad_output=plain_flow(flow, tape).values,
            input=self.x,
            weight=self.filters,
            bias_sizes=None,
            stride=self.window.stride,
            padding=self.window.padding,
            dilation=(1, 1),
            transposed=False,
            output_padding=(0, 0),
            groups=1,
            output_mask=(wants_input, wants_filters, False),
        )
        if wants_filters:
            tape.gradients[self.place, "filters"] = by_filters
        if not wants_input:
            return flow
        return Flow(by_input.contiguous(memory_format=torch.channels_last))
