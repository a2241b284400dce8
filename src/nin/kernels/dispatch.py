"""Choose, module by module, between a kernel and the module itself."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

from nin.kernels.cpu import threads

# Under this many input values PyTorch is about as fast, and one prediction need not wait for Numba to load.
MIN_VALUES = 1 << 17

_plain = ContextVar("plain", default=False)
_first_image: ContextVar[int | None] = ContextVar("first_image", default=None)


def plain_modules() -> AbstractContextManager[None]:
    """Run stock PyTorch modules only, in this thread, until the block ends."""
    return _setting(_plain, True)


def batch_share(first: int) -> AbstractContextManager[None]:
    """Batches are parts of larger ones, from image `first` on. On a CPU, dropout then masks as it would the whole."""
    return _setting(_first_image, first)


@contextmanager
def _setting(variable: ContextVar, value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def run(modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    """What calling the modules in turn gives, in the memory format of `x`."""
    if not _eligible(modules, x):
        for module in modules:
            x = module(x)
        return x
    was_channels_last = x.is_contiguous(memory_format=torch.channels_last)
    x = x.contiguous(memory_format=torch.channels_last)
    while modules:
        x, used = _step(modules, x)
        modules = modules[used:]
    return x if was_channels_last else x.contiguous()


def _eligible(modules: Sequence[nn.Module], x: Tensor) -> bool:
    """Kernels are opaque to tracers, function transforms and hooks, so any of those gets the plain modules."""
    return (
        type(x) is Tensor
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and x.device.type == "cpu"
        and x.ndim == 4
        and threads.AVAILABLE
        and not _plain.get()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and not torch_module._has_any_global_hook()
        and not any(
            m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks for m in modules
        )
    )


def _step(modules: Sequence[nn.Module], x: Tensor) -> tuple[Tensor, int]:
    """Run the first module, or the first two as one, and say how many that was."""
    first, second = modules[0], modules[1] if len(modules) > 1 else None
    dropping = type(first) is nn.Dropout and first.training and 0 < first.p < 1
    least = 1 if dropping and _first_image.get() is not None else MIN_VALUES
    if x.numel() < least or x.dtype not in (torch.float32, torch.bfloat16):
        return first(x), 1
    from nin.kernels.cpu import dropout, norm, winograd

    if dropping:
        return dropout.Dropout.apply(x, first.p, int(torch.randint(1 << 62, ())), _first_image.get() or 0), 1
    if type(first) is nn.Conv2d and _suits_winograd(first, x):
        pool = second if type(second) is nn.MaxPool2d and not second.return_indices else None
        return winograd.Convolution.apply(x, first.weight, first.bias, pool), 1 + (pool is not None)
    if type(first) is nn.BatchNorm2d and type(second) is nn.ReLU and _is_usual_norm(first, x):
        return norm.norm_relu(x, first), 2
    return first(x), 1


def _suits_winograd(conv: nn.Conv2d, x: Tensor) -> bool:
    window = conv.kernel_size[0]
    return (
        conv.kernel_size in ((3, 3), (5, 5))
        and conv.padding in ("same", (window // 2, window // 2))
        and (conv.stride, conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), (1, 1), 1, "zeros")
        and x.shape[1] == conv.in_channels
        and conv.in_channels % 8 == conv.out_channels % 8 == 0  # the transforms work on eight channels at a time
        and x.dtype == conv.weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def _is_usual_norm(norm: nn.BatchNorm2d, x: Tensor) -> bool:
    return (
        norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.weight.dtype == torch.float32
        and x.shape[1] == norm.num_features
    )
