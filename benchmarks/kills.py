"""Kill a run with SIGKILL again and again, resume it each time, and compare its weights with an unbroken run's."""

import argparse
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from common import NIN, run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=50)
arguments = parser.parse_args()
random.seed(0)


def saved(folder):
    return (folder / "checkpoint.safetensors").stat().st_mtime_ns if (folder / "checkpoint.safetensors").exists() else 0


with tempfile.TemporaryDirectory() as scratch:
    data, whole, broken = (Path(scratch, name) for name in ("data.npz", "whole", "broken"))
    np.savez(
        data, x=np.random.default_rng(0).integers(256, size=(200, 24, 24, 3), dtype=np.uint8), y=np.arange(200) % 4
    )
    job = [
        *NIN,
        "train",
        data,
        "--arch",
        "nin-tiny",
        "--epochs",
        arguments.kills,
        "--device",
        "cpu",
        "--resume",
        "--out",
    ]
    run(*job, whole)
    in_a_save, resumed = 0, set()
    for kill in range(arguments.kills):
        environment = os.environ | {"NIN_CHECKPOINT_SECONDS": "0"}
        with subprocess.Popen(
            list(map(str, [*job, broken])), env=environment, stderr=subprocess.PIPE, text=True
        ) as process:
            if kill % 10:  # one in ten is killed while it starts up, and the others once they have saved again
                resumed.add(next(line for line in process.stderr if line.startswith(("Resuming", "Epoch"))))
                before = saved(broken)
                while saved(broken) == before:
                    time.sleep(0.005)
            time.sleep(random.uniform(0, 0.4 if kill % 10 else 2.5))
            while kill % 3 == 1 and process.poll() is None and not any(broken.glob(".checkpoint.*")):
                pass
            process.kill()
        assert process.returncode == -9, f"the run ended by itself, with {process.returncode}"
        in_a_save += any(broken.glob(f".checkpoint.{process.pid}.*"))
    print(f"{arguments.kills} kills, {in_a_save} of them in a save; it resumed from {len(resumed) - 1} different steps")
    run(*job, broken)
    tensors = [
        (content := (folder / "model.safetensors").read_bytes())[8 + int.from_bytes(content[:8], "little") :]
        for folder in (whole, broken)
    ]
    print("bit-identical" if tensors[0] == tensors[1] else "DIFFERENT")
