"""Choose, module by module, between a kernel and the module itself."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import groupby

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


class Chain(nn.Module):
    """A module that calls its children in turn. Kernels see through it, and join its last ones to what follows."""

    def forward(self, x: Tensor) -> Tensor:
        return run(list(self.children()), x)


def adopt(network: nn.Module) -> None:
    """Let the kernels run the 3x3 and 5x5 convolutions inside a network whose `forward` is someone else's."""
    for module in network.modules():
        if type(module) is nn.Conv2d and module.kernel_size in ((3, 3), (5, 5)):
            module.__class__ = Conv2d


class Conv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if _eligible(x) and x.numel() >= MIN_VALUES:
            from nin.kernels.cpu import chain

            if chain.is_usual_convolution(self, x):
                return chain.convolve(self, x)
        return super().forward(x)


def run(modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    """What calling the modules in turn gives, in the memory format of `x`."""
    if not _eligible(x):
        for module in modules:
            x = module(x)
        return x
    was_channels_last = x.is_contiguous(memory_format=torch.channels_last)
    x = x.contiguous(memory_format=torch.channels_last)
    for hooked, group in groupby(_opened(modules), _is_hooked):
        waiting = deque(group)
        while waiting:
            x = waiting.popleft()(x) if hooked else _step(waiting, x)
    return x if was_channels_last else x.contiguous()


def _eligible(x: Tensor) -> bool:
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
    )


def _is_hooked(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks) or "forward" in vars(module) or module._compiled_call_impl is not None


def _opened(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        if type(module).forward is Chain.forward and not _is_hooked(module):
            yield from _opened(module.children())
        else:
            yield module


def _step(modules: deque[nn.Module], x: Tensor) -> Tensor:
    """Take one or more modules from the front, and run them."""
    first = modules[0]
    dropping = type(first) is nn.Dropout and first.training and 0 < first.p < 1
    least = 1 if dropping and _first_image.get() is not None else MIN_VALUES
    if x.numel() >= least and x.ndim == 4 and x.dtype in (torch.float32, torch.bfloat16):
        from nin.kernels.cpu import chain, dropout, fourier

        if dropping:
            seed = int(torch.randint(1 << 62, ()))
            return dropout.Dropout.apply(x, modules.popleft().p, seed, _first_image.get() or 0)
        if (y := chain.run_stages(modules, x)) is not None:
            return y
        if type(first) is nn.Conv2d and fourier.pays(first, x):
            modules.popleft()
            return fourier.convolve(first, x)
    return modules.popleft()(x)
