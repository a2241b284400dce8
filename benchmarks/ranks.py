"""Two gloo ranks against one process, with batch norm; and a restart after one rank is killed. Linux only."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import metrics, run

from nin.experiments.demo import SAMPLE

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
JOB = ["-m", "nin", "train", SAMPLE, "--arch", "nin-tiny", "--epochs", 1, "--val", 0.3, "--device", "cpu", "--resume"]

with tempfile.TemporaryDirectory() as scratch:
    for name, launcher in (("one", [sys.executable]), ("two", [*TORCHRUN, "--nproc-per-node", 2])):
        for seed in range(3):
            run(*launcher, *JOB, "--seed", seed, "--out", f"{scratch}/{name}{seed}")
        print(name, *(f"{metrics(f'{scratch}/{name}{seed}')[-1]['val_accuracy']:.2%}" for seed in range(3)), flush=True)

    folder = Path(scratch, "killed")
    command = list(map(str, [*TORCHRUN, "--nproc-per-node", 2, "--max-restarts", 1, *JOB, "--out", folder]))
    environment = os.environ | {"NIN_CHECKPOINT_SECONDS": "1"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as agent:
        while agent.poll() is None and not (folder / "checkpoint.safetensors").exists():
            time.sleep(0.05)
        time.sleep(1.5)
        os.kill(int(Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split()[-1]), signal.SIGKILL)
        output = agent.communicate()[0]
    print(f"killed a rank: exit {agent.returncode};", *re.findall("Resuming.*", output))
    print(f"it ended at {metrics(folder)[-1]['val_accuracy']:.2%}")
