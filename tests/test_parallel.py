import threading
from types import SimpleNamespace

import pytest

from nin import parallel


@pytest.mark.parametrize(
    ("seconds", "on_the_caller"),
    [
        ([0] * 20, 20),
        ([1] + [0] * 19, 20),
        ([1e-3, 1e-3, 0] * 7, 21),
        ([1e-3] * 20, 3),
        ([1] * 20, 2),
        ([0] * 5 + [1] * 15, 7),
    ],
)
def test_only_a_run_of_slow_calls_moves_to_threads(monkeypatch, seconds, on_the_caller):
    spent = []
    monkeypatch.setattr(parallel, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))

    def call(i):
        spent.append(seconds[i])
        return i, threading.current_thread() is threading.main_thread()

    results = list(parallel.mapped_if_slow(call, range(len(seconds)), 4))
    assert results == [(i, i < on_the_caller) for i in range(len(seconds))]
