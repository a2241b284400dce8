"""How time and memory grow with the number of images. Linux only: the memory is the peak of RssAnon."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import NIN, metrics
from PIL import Image

# A very cheap network, so that the data's path is what is measured.
ARCHITECTURE = '[[blocks]]\nwindow = 4\nstride = 4\nwidths = [32, 32, "classes"]\nlinear_output = true\n'
IN_MEMORY = [
    sys.executable,
    "-c",
    "from nin import cli; from nin.data.images import store; store.MEMORY_BYTES = 1 << 40; cli.main()",
]


def watched(*command):
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.05)
    assert not process.returncode
    return f"{time.perf_counter() - start:.1f} s, {peak / 1024:.0f} MiB"


with tempfile.TemporaryDirectory() as scratch:
    root, rng = Path(scratch), np.random.default_rng(0)
    os.environ["NIN_CACHE"] = str(root / "cache")
    (root / "cheap.toml").write_text(ARCHITECTURE)
    rates = {"streamed": [], "in-memory": [], "small": []}
    in_turn = [(500_000, NIN, "streamed"), (500_000, IN_MEMORY, "in-memory")] * 3
    for count, command, name in (*in_turn, (50_000, NIN, "small")):
        data = root / f"{count}.npz"
        if not data.exists():
            np.savez(data, x=rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8), y=np.arange(count) % 10)
            os.sync()  # or the first run would pay for writing it
        shutil.rmtree(root / name, ignore_errors=True)
        cost = watched(*command, "train", data, "--out", root / name, "--arch", root / "cheap.toml", "--epochs", 1)
        rates[name].append((count - 2_000) / metrics(root / name)[-1]["seconds"])
        print(f"train, {count:,} images, {name}: {cost}, {rates[name][-1]:,.0f} images/s", flush=True)
    print(f"streaming keeps {statistics.median(rates['streamed']) / statistics.median(rates['in-memory']):.0%}")
    Image.effect_noise((32, 32), 40).save(root / "one.jpg")
    content = (root / "one.jpg").read_bytes()
    for count in (10_000, 100_000):
        for i in range(count):
            (folder := root / f"files{count}" / str(i // 1000)).mkdir(parents=True, exist_ok=True)
            (folder / f"{i}.jpg").write_bytes(content)
        print(f"predict, {count:,} files:", watched(*NIN, "predict", root / "small", root / f"files{count}", "--json"))
