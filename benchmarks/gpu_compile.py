"""Compile the GPU's kernels for cards that need not be here, and give their registers, spills and shared memory.

A task is one step of a pass, which the self-check tunes among a few choices. This fails if a choice does not compile,
or if some task has none that fits the card.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import defaultdict, deque
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from msgspec.structs import astuple
from triton.backends.compiler import GPUTarget

import nin
from nin import kernels
from nin.kernels.gpu import describe
from nin.kernels.gpu.card import Card
from nin.kernels.gpu.launch import Compiler
from nin.kernels.gpu.trial import Trial
from nin.kernels.gpu.verdicts import Settings
from nin.models.card import Card as ModelCard
from nin.models.fold import folded
from nin.models.model import Model
from nin.models.table import ARCHITECTURES

CARDS = {
    80: Card("A100", (8, 0), 108, 163 << 10),
    86: Card("RTX 3090", (8, 6), 82, 99 << 10),
    89: Card("RTX 4090", (8, 9), 128, 99 << 10),
    90: Card("H100", (9, 0), 132, 227 << 10),
}


class Mode(NamedTuple):
    learns: bool
    autocast: torch.dtype | None = None
    precision: str = "tf32"
    folds: bool = False


MODES = {
    "train": Mode(learns=True, autocast=torch.bfloat16),
    "validate": Mode(learns=False, autocast=torch.bfloat16),
    "predict": Mode(learns=False, precision="tf32x3", folds=True),
    "train-float16": Mode(learns=True, autocast=torch.float16),
    "train-tf32": Mode(learns=True),
    "train-float32": Mode(learns=True, precision="tf32x3"),
}


class Usage(NamedTuple):
    spilled: int  # bytes of stack for each thread
    registers: int
    shared: int


class AbsentGpu:
    """Enough of a driver for Triton to compile."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class Recorder(Compiler):
    """Notes which task and choice each kernel belongs to."""

    def __init__(self, card, first_choices=False):
        super().__init__(card)
        self.first_choices = first_choices
        self.current, self.owners = None, []

    def run(self, task, choices, work):
        def noted(choice):
            self.current = task, choice.replace(programs=1)
            result = work(choice)
            self.current = None
            return result

        return super().run(task, choices[:1] if self.first_choices else choices, noted)

    def launch(self, kernel, grid, /, **arguments):
        super().launch(kernel, grid, **arguments)
        self.owners.append(self.current or (f"{kernel.__name__} {len(self.owners)}", Settings(rows=0, columns=0)))


def trial_of(arch, mode):
    """The first run of stages in a named network, if it has one, on two images."""
    spec = ARCHITECTURES[arch]
    model = Model(ModelCard(architecture=spec, classes=tuple(map(str, range(spec.classes)))), nin.create_model(arch))
    network = folded(model).network if mode.folds else model.network.train(mode.learns)
    modules = [m for m in network.modules() if not list(m.children())]
    if mode.folds:  # a prediction wants the maps
        modules = [m for m in modules if not isinstance(m, kernels.Mean)]
    x = torch.zeros(2, spec.channels, *spec.size).to(memory_format=torch.channels_last)
    stages = describe.take_stages(deque(modules), spec.channels)
    with torch.set_grad_enabled(mode.learns), torch.autocast("cpu", mode.autocast, mode.autocast is not None):
        case = describe.case_of(stages, x)
    return case and Trial.create(replace(case, precision=mode.precision), x.shape, x.device)


@cache
def usage(compiled):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    return Usage(stack, registers, compiled.metadata.shared)


def worst(usages):
    return Usage(*map(max, zip(*usages, strict=True)))


def report(capability, trial, arguments):
    """A line for one pass on one card, and whether all is well."""
    card = CARDS[capability]
    triton.runtime.driver.set_active(AbsentGpu(capability))
    trial.fused(recorder := Recorder(card, arguments.first_choices))
    recorder.compile()
    compiled = [request.compiled() for request in recorder.requests]
    tasks = defaultdict(lambda: defaultdict(list))
    for (task, choice), kernel in zip(recorder.owners, compiled, strict=True):
        tasks[task][choice].append(usage(kernel))
    leanest = []
    for task, choices in tasks.items():
        usages = {choice: worst(own) for choice, own in choices.items()}
        if arguments.verbose:
            for choice, used in usages.items():
                print(f"    {task:34} {astuple(choice)!s:32} {used}")
        fitting = [used for used in usages.values() if used.shared <= card.shared_bytes]
        if not fitting:
            return f"NOTHING FITS for {task}", False
        leanest.append(min(fitting))
    most, spilling = worst(leanest), sum(used.spilled > 0 for used in leanest)
    return (
        f"{len(set(compiled))} kernels. With each task's leanest choice: at most {most.registers} registers and "
        f"{most.shared >> 10} of {card.shared_bytes >> 10} KiB; {spilling} of {len(leanest)} tasks spill, "
        f"at most {most.spilled} bytes"
    ), True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archs", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--cards", type=int, nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["train", "validate", "predict"])
    parser.add_argument("--first-choices", action="store_true", help="compile only the first choice of each task")
    parser.add_argument("--verbose", action="store_true", help="list every choice")
    arguments = parser.parse_args()
    print(f"Triton {triton.__version__}")
    outcomes = []
    for capability, arch, mode in product(arguments.cards, arguments.archs, arguments.modes):
        line, fine = "no stages", True
        if trial := trial_of(arch, MODES[mode]):
            line, fine = report(capability, trial, arguments)
        print(f"sm_{capability} {arch} {mode}: {line}", flush=True)
        outcomes.append(fine)
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
