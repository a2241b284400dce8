"""Which device to compute on, and in what precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nin.errors import InputError


def choose_device(name: str | None = None) -> torch.device:
    """The named device if it works; with no name, a CUDA GPU, else the CPU."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdigit() else str(name))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"There is no device {name!r} here. Use cpu, cuda or cuda:N, or leave it out.") from None
    return device


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Real float32: no autocast, and none of the TF32 that cuDNN uses by default."""
    before = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.backends.cudnn.conv.fp32_precision = before  # type: ignore[attr-defined]
