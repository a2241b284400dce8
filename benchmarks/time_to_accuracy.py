"""Time `nin train` as a whole process and test its model, beside the Keras script's projected 164 epochs.

Options that this script does not know go to `nin train`.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import NIN, accuracy, keras_rate, run

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("data")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--keras-python", help="an interpreter that has Keras and TensorFlow")
parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
arguments, options = parser.parse_known_args()

results = []
with tempfile.TemporaryDirectory() as scratch:
    for seed in arguments.seeds:
        out = (arguments.keep or Path(scratch)) / f"seed{seed}"
        took, _ = run(
            *NIN,
            "train",
            arguments.data,
            "--out",
            out,
            "--seed",
            seed,
            *options,
            NUMBA_CACHE_DIR=f"{scratch}/jit{seed}",
        )
        results.append((took, accuracy(out, arguments.data)))
        print(f"seed {seed}: {took:.0f} s, {results[-1][1]:.2%}", flush=True)
took, score = map(statistics.mean, zip(*results, strict=True))
print(f"mean: {took:.0f} s, {score:.2%}")
if arguments.keras_python:
    rate = keras_rate(arguments.keras_python)
    projected = 164 * 391 * 128 / rate
    print(f"Keras: {rate:.0f} images/s, {projected / 3600:.1f} hours projected, {projected / took:.0f} times as long")
