"""Run Python callables on PyTorch's own OpenMP threads.

Those threads spin for milliseconds after every PyTorch operation, so a second pool would fight them for the cores.
Inside their parallel region PyTorch and its BLAS run single-threaded, which lets a task mix both with Numba kernels.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_parallel: Any = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
AVAILABLE = _parallel is not None


def spread(task: Callable[[slice], T], count: int) -> list[T]:
    """Call `task` on one share of `range(count)` per thread. Results come in order, so sums are reproducible."""
    shares = min(torch.get_num_threads(), count)
    waiting = iter(range(shares))
    results: dict[int, T] = {}
    failures: list[BaseException] = []
    inference = torch.is_inference_mode_enabled()

    def work(_: object) -> None:
        try:
            with torch.inference_mode(inference), torch.no_grad():
                for i in waiting:
                    results[i] = task(slice(count * i // shares, count * (i + 1) // shares))
        except BaseException as failure:  # ctypes would print it and carry on
            failures.append(failure)

    _parallel(_Callback(work), None, ctypes.c_uint(shares), ctypes.c_uint(0))
    if failures:
        raise failures[0]
    return [results[i] for i in range(shares)]
