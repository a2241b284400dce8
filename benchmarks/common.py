"""What the benchmarks share."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

NIN = [sys.executable, "-m", "nin"]


def run(*command, **environment):
    """The wall time of a whole process, and its output."""
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def accuracy(model, data):
    return json.loads(run(*NIN, "eval", model, data, "--json")[1])["accuracy"]


def keras_rate(python):
    """The best of three processes, since one may run at little over half the rate of the next."""
    return max(float(run(python, Path(__file__).with_name("keras_rate.py"))[1].split()[-1]) for _ in range(3))


def seconds(function, at_least=2.0, warm_up=1):
    """The median time of a call."""
    for _ in range(warm_up):
        function()
    times = []
    while len(times) < 3 or sum(times) < at_least:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def metrics(run_folder):
    return [json.loads(line) for line in (Path(run_folder) / "metrics.jsonl").read_text().splitlines()]
