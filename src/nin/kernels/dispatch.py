"""Choose, module by module, between a kernel and the module itself."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from nin.kernels import jobs
from nin.kernels.cpu import threads
from nin.kernels.gpu import card as cards
from nin.kernels.gpu import choose
from nin.kernels.padded import AvgPool2d
from nin.kernels.stages import in_turn, pool_geometry

# Under this many input values PyTorch is about as fast, and one prediction need not wait for Numba to load.
MIN_VALUES = 1 << 17

_plain = ContextVar("plain", default=False)
_first_image: ContextVar[int | None] = ContextVar("first_image", default=None)
_job: ContextVar[jobs.Job | None] = ContextVar("job", default=None)


def plain_modules() -> AbstractContextManager[None]:
    """Run stock PyTorch modules only, in this thread, until the block ends."""
    return _setting(_plain, True)


def batch_share(first: int) -> AbstractContextManager[None]:
    """Batches are parts of larger ones, from image `first` on. On a CPU, dropout then masks as it would the whole."""
    return _setting(_first_image, first)


def working_on(job: jobs.Job) -> AbstractContextManager[None]:
    """Calls in this thread are part of `job` until the block ends. Outside any, they are taken to go on for long."""
    return _setting(_job, job)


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
    """Let the kernels run the 3x3 and 5x5 convolutions inside a network whose `forward` is someone else's.

    Its padded averages get the gradient that is right on a GPU.
    """
    for module in network.modules():
        if type(module) is nn.AvgPool2d and any(pool_geometry(module)[4:]):
            module.__class__ = AvgPool2d
        if type(module) is nn.Conv2d and module.kernel_size in ((3, 3), (5, 5)):
            module.__class__ = Conv2d


class Conv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if _eligible(x) and _has_cpu_kernels(x) and x.numel() >= MIN_VALUES:
            from nin.kernels.cpu import chain

            if chain.is_usual_convolution(self, x):
                return chain.convolve(self, x)
        return super().forward(x)


def run(modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    """What calling the modules in turn gives, in the memory format of `x`."""
    if not _eligible(x):
        return in_turn(modules, x)
    if card := cards.find_card(x.device):
        return _walk(modules, x, partial(choose.step, card=card, job=_job.get() or jobs.Job()))
    if not _has_cpu_kernels(x):
        return in_turn(modules, x)
    y = _walk(modules, x.contiguous(memory_format=torch.channels_last), _cpu_step)
    return y if x.is_contiguous(memory_format=torch.channels_last) else y.contiguous()


def _walk(modules: Sequence[nn.Module], x: Tensor, step: Callable[[deque[nn.Module], Tensor], Tensor]) -> Tensor:
    for hooked, group in groupby(_opened(modules), _is_hooked):
        waiting = deque(group)
        while waiting:
            x = waiting.popleft()(x) if hooked else step(waiting, x)
    return x


def _eligible(x: Tensor) -> bool:
    """Kernels are opaque to tracers, function transforms and hooks, so any of those gets the plain modules."""
    return (
        type(x) is Tensor
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and x.ndim == 4
        and _are_allowed()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and not torch_module._has_any_global_hook()
        and not is_in_torch_dispatch_mode()
    )


def _has_cpu_kernels(x: Tensor) -> bool:
    return x.device.type == "cpu" and threads.AVAILABLE


def cpu_kernels_are_on() -> bool:
    return threads.AVAILABLE and _are_allowed()


def _are_allowed() -> bool:
    return not _plain.get() and jobs.switch() != "off"


def _is_hooked(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks) or "forward" in vars(module) or module._compiled_call_impl is not None


def _opened(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        if type(module).forward is Chain.forward and not _is_hooked(module):
            yield from _opened(module.children())
        else:
            yield module


def _cpu_step(modules: deque[nn.Module], x: Tensor) -> Tensor:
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
