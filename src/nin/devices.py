"""Which device to compute on, and in what precision."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch.backends import cudnn

from nin.errors import InputError

# OpenMP's threads do not survive a fork, and a child that asks for them waits for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def choose_device(name: str | None = None, gpu: int | None = None) -> torch.device:
    """The named device if it works; with no name, a CUDA GPU, else the CPU. `gpu` says which, if it is to be a GPU."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdigit() else str(name))
        if device.type == "cuda" and gpu is not None:  # before anything opens a context on another
            name = f"cuda:{gpu}"
            device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"There is no device {name!r} here. Use cpu, cuda or cuda:N, or leave it out.") from None
    return device


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


class _Held:
    """A process-wide setting of PyTorch's, which has this value for as long as any thread holds it.

    `owners` run from the general to the particular. A particular one is set only if it does not follow the general,
    since once set it never follows again.
    """

    def __init__(self, owners: Sequence[object], name: str, value: object) -> None:
        self.owners, self.name, self.value = owners, name, value
        self._lock, self._holders = threading.Lock(), 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._holders += 1
            for owner in self.owners:
                if (before := getattr(owner, self.name)) != self.value:
                    setattr(owner, self.name, self.value)
                    self._undo.callback(setattr, owner, self.name, before)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                self._undo.close()


_NO_TF32 = _Held([cudnn, cudnn.conv], "fp32_precision", "ieee")  # type: ignore[attr-defined]
_TIMED_ALGORITHMS = _Held([cudnn], "benchmark", True)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Real float32: no autocast, and none of the TF32 that cuDNN uses by default."""
    with _NO_TF32 if device.type == "cuda" else nullcontext(), torch.autocast(device.type, enabled=False):
        yield


def fastest_convolutions(device: torch.device) -> AbstractContextManager[None]:
    """Let cuDNN time its algorithms, unless the program has asked PyTorch for results that repeat."""
    repeatable = torch.are_deterministic_algorithms_enabled() or cudnn.deterministic
    return _TIMED_ALGORITHMS if device.type == "cuda" and not repeatable else nullcontext()
