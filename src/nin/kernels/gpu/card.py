"""What the kernels need to know of a GPU, and how to time work on one."""

import statistics
import time
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

_OLDEST = (8, 0)  # that Triton supports
_CYCLES_A_SECOND = 2.5e9  # about a card's fastest clock
_REPEATS = 5


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most that one program may have

    @property
    def has_warp_groups(self) -> bool:
        """Whether its tensor cores read shared memory. Others hold both operands in registers, in smaller tiles."""
        return self.capability[0] in (9, 10)


@cache
def find_card(device: torch.device) -> Card | None:
    """The card behind `device`, if Triton is there and can compile for it."""
    if device.type != "cuda" or torch.version.hip or find_spec("triton") is None:
        return None
    facts = torch.cuda.get_device_properties(device)
    capability = facts.major, facts.minor
    if capability < _OLDEST:
        return None
    shared_bytes = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(facts.name, capability, facts.multi_processor_count, shared_bytes)


def seconds(work: Callable[[], object], graphed: bool) -> float:
    """The median time of a call. If it is to be `graphed`, the time that the host takes to launch it does not count."""
    work()
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    launching = time.perf_counter() - began
    spans = []
    for _ in range(_REPEATS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if graphed:  # hold the card back until the host has queued everything
            torch.cuda._sleep(int((2 * launching + 2e-4) * _CYCLES_A_SECOND))
        start.record()
        work()
        end.record()
        spans.append((start, end))
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans) / 1000


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
