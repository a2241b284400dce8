"""Average pooling whose gradient is right on a GPU."""

from torch import Tensor, nn


class AvgPool2d(nn.AvgPool2d):
    """With padding, and channels last, the CUDA backward pass of PyTorch 2.11 sends gradients to the wrong pixels."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(safe_to_average(x))


def safe_to_average(x: Tensor) -> Tensor:
    if x.is_cuda and x.requires_grad:
        return x.contiguous()
    return x
