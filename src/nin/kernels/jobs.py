"""What a caller knows of the work ahead, and what the user has asked of the kernels."""

import math
import os
from dataclasses import dataclass, field
from typing import Any

from nin.errors import InputError


@dataclass(kw_only=True)
class Job:
    """Work of a known length. On a GPU, it gets the fused kernels only if it is long enough to repay their start."""

    images: float = math.inf  # that will go through the network in all
    graphed: bool = False  # it will be replayed from a CUDA graph, so launching a kernel costs nothing

    # What became of it. A job decides each case once, and so keeps to one path.
    launchers: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    too_short: bool = field(default=False, init=False)

    @property
    def fused(self) -> bool:
        """Whether the GPU's kernels have run any of it."""
        return any(self.launchers.values())


def switch() -> str:
    """`off` is the plain modules everywhere. With `on`, no job is too short for the GPU's kernels."""
    choice = os.environ.get("NIN_KERNELS", "").strip().lower() or "auto"
    if choice not in ("auto", "on", "off"):
        raise InputError(f"NIN_KERNELS must be auto, on or off, not {choice!r}.")
    return choice
