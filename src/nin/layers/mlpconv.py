"""The mlpconv layer: a perceptron slid over the image."""

from collections.abc import Callable, Sequence

from torch import nn

from nin import kernels


class MLPConv2d(kernels.Chain):
    """A convolution followed by 1x1 convolutions, one layer per entry of `widths`, each with a ReLU.

    With a single width it is the paper's baseline, the linear convolution.

    Args:
        padding: zeros on each side; by default `kernel_size // 2`, which keeps the size under an odd kernel.
        norm: makes the normalisation that goes before each ReLU from its width, as `nn.BatchNorm2d` does.
        pool: applied straight after the first convolution, so that the 1x1 layers run on the pooled maps.
        linear_output: leaves the last layer without normalisation and ReLU.

    The children are `conv1`, `pool`, `norm1`, `relu1`, `conv2` and so on, in the order in which they run.
    """

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int],
        kernel_size: int,
        stride: int = 1,
        padding: int | None = None,
        *,
        bias: bool = True,
        norm: Callable[[int], nn.Module] | None = None,
        pool: nn.Module | None = None,
        linear_output: bool = False,
    ) -> None:
        super().__init__()
        if not widths or min(widths) < 1:
            raise ValueError(f"An mlpconv needs one or more positive widths, not {widths!r}.")
        self.in_channels, self.out_channels = in_channels, widths[-1]
        window = (kernel_size, stride, kernel_size // 2 if padding is None else padding)
        for i, width in enumerate(widths, 1):
            self.add_module(f"conv{i}", nn.Conv2d(in_channels, width, *window, bias=bias))
            if i == 1 and pool is not None:
                self.add_module("pool", pool)
            if i < len(widths) or not linear_output:
                if norm is not None:
                    self.add_module(f"norm{i}", norm(width))
                self.add_module(f"relu{i}", nn.ReLU())
            in_channels, window = width, (1, 1, 0)
