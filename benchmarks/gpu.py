"""Every speed and memory figure for a GPU, beside stock PyTorch and torch.compile in a CUDA graph.

Run it with nothing else on the card, and send us all that it prints. It uses caches of its own.
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from common import NIN, run

import nin
from nin import kernels
from nin.console import log
from nin.data.sources import open_source
from nin.devices import choose_device, fastest_convolutions, has_bf16
from nin.models.fold import folded
from nin.models.model import Model
from nin.parallel import cores, mapped
from nin.training.distributed import Team
from nin.training.initialize import fit_stem, initialize
from nin.training.loop import fit
from nin.training.path import computing_on
from nin.training.request import Request
from nin.training.run import Run

DEVICE = choose_device()
ROUNDS, REPLAYS = 5, 20
PROFILED_BATCH = 1024


class Case(NamedTuple):
    arch: str
    batch_size: int
    trains: bool

    def __str__(self):
        return f"{'train' if self.trains else 'infer'} {self.arch}, batch {self.batch_size}"


CASES = [
    Case("nin", 1024, trains=True),
    Case("nin-bn", 1024, trains=True),
    Case("nin", 128, trains=True),
    Case("nin-bn", 128, trains=True),
    Case("nin", 1024, trains=False),
]
COMPILED = [(case, "torch.compile") for case in CASES] + [(case, "nin") for case in CASES if case.batch_size > 128]


def stepper(case, contender, job=None):
    """Forward, backward and SGD under autocast; or a forward pass with the weights in bfloat16. Channels last."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if has_bf16(DEVICE) else torch.float32
    net = nin.create_model(case.arch).to(DEVICE, memory_format=torch.channels_last).train(case.trains)
    x = torch.randn(case.batch_size, 3, 32, 32, device=DEVICE).to(dtype, memory_format=torch.channels_last)
    labels = torch.randint(10, (case.batch_size,), device=DEVICE)
    if not case.trains:
        net.to(dtype)
    optimizer = torch.optim.SGD(net.parameters(), 1e-4, 0.9, weight_decay=2e-4, nesterov=True, fused=True)
    forward = torch.compile(net, dynamic=False) if contender == "torch.compile" else net

    def step():
        path = kernels.working_on(job) if contender == "nin" else kernels.plain_modules()
        autocast = torch.autocast(DEVICE.type, dtype, cache_enabled=False) if has_bf16(DEVICE) else nullcontext()
        with path, autocast, torch.set_grad_enabled(case.trains):
            logits = forward(x)
        if case.trains:
            F.cross_entropy(logits.float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


class Contender:
    """A step that is warmed up, weighed and captured."""

    def __init__(self, step):
        self.step = step  # its tensors must outlive the graph
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                step()
            torch.cuda.reset_peak_memory_stats()
            resting = torch.cuda.memory_allocated()
            step()
            self.peak_bytes = torch.cuda.max_memory_allocated() - resting
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            step()


def seconds_a_call(function):
    began = now()
    for _ in range(REPLAYS):
        function()
    return (now() - began) / REPLAYS


def compare(case):
    """The contenders take turns, and each gets its median."""
    job = kernels.Job(graphed=True)
    contenders = {name: Contender(stepper(case, name, job)) for name in ("nin", "stock")}
    try:
        contenders["torch.compile"] = Contender(stepper(case, "torch.compile"))
    except Exception as error:
        print(f"  torch.compile failed, so the ratio is against stock layers alone: {str(error)[:200]}")
    calls = {name: contender.graph.replay for name, contender in contenders.items()}
    calls |= {f"{name}, no graph": stepper(case, name, kernels.Job()) for name in ("nin", "stock")}
    rounds = [{name: seconds_a_call(call) for name, call in calls.items()} for _ in range(1 + ROUNDS)][1:]
    times = {name: statistics.median(own[name] for own in rounds) for name in calls}

    peers = [name for name in contenders if name != "nin"]
    speed = min(times[name] for name in peers) / times["nin"]
    memory = contenders["nin"].peak_bytes / min(contenders[name].peak_bytes for name in peers)
    path = "fused" if job.fused else "NOT FUSED"
    print(f"{case} ({path}): {speed:.2f} times the best peer's speed, in {memory:.2f} times the least memory")
    for name, took in times.items():
        peak = f"{contenders[name].peak_bytes >> 20:6,} MiB" if name in contenders else ""
        print(f"  {name:16}{took * 1000:8.3f} ms {case.batch_size / took:10,.0f} images/s {peak}")
    if case.batch_size == PROFILED_BATCH:
        profile(calls["nin"])


def profile(replay):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        replay()
        torch.cuda.synchronize()
    for event in sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)[:10]:
        print(f"    {event.device_time_total:7.0f} us in {event.count:2} of {event.key[:70]}")


def compile_side_by_side(caches):
    """Fill both compilers' caches while nothing is being timed. What they timed in the crowd is thrown away."""

    def fill(index):
        environment = os.environ | {"NIN_CACHE": str(caches / "crowded")}
        subprocess.run([sys.executable, __file__, "--compile", str(index)], capture_output=True, env=environment)

    list(mapped(fill, range(len(COMPILED)), workers=max(1, cores() // 2)))
    for choice in caches.rglob("*.best_config"):
        choice.unlink()


def whole_process(data, epochs):
    """From start to exit, with empty caches and the default choice of kernels. It scores one view, not six."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [*NIN, "train", data, "--out", Path(scratch, "run"), "--recipe", "sprint", "--epochs", epochs]
        took, _ = run(*command, "--val", 0, NIN_KERNELS="auto", **cache_settings(Path(scratch)))
    print(f"nin train --recipe sprint --epochs {epochs} --val 0, as a whole process: {took:.1f} s")


def race(data, lengths, seeds):
    """Time to 94% by cifar10-airbench's rules, at each length until one gets there. Then that run as a process.

    The clock covers whitening, training and a six-view evaluation, but not making the network, putting the images on
    the card or compiling. Unlike airbench's, it also covers capturing the CUDA graphs.
    """
    for epochs in lengths:
        unset = dict.fromkeys(("arch", "backbone", "source", "size", "flip", "seed"))
        request = Request(recipe="sprint", changes={"epochs": epochs, "val": 0.0}, **unset)
        plan, dataset = request.resolve(open_source(data), None, None, DEVICE)
        test = dataset.splits["test"]
        pixels, labels = (torch.as_tensor(array, device=DEVICE) for array in (test.pixels(slice(None)), test.labels))
        laps = [lap(plan.replace(seed=seed), dataset, pixels, labels) for seed in (0, *range(seeds))]
        mean = Lap(*map(statistics.mean, zip(*laps[1:], strict=True)))  # the first lap compiles
        took = mean.whitening + mean.training + mean.scoring
        print(
            f"{epochs} epochs, mean of {seeds} seeds: {took:.3f} s, {mean.six:.2%} in six views, {mean.one:.2%} in one"
        )
        print(f"  whitening {mean.whitening:.3f} s, training {mean.training:.3f} s, scoring {mean.scoring:.3f} s")
        if mean.six >= 0.94:
            whole_process(data, epochs)
            return
    print("94% was not reached.")


class Lap(NamedTuple):
    whitening: float  # seconds
    training: float
    scoring: float
    one: float  # accuracy, by the number of views
    six: float


def lap(plan, dataset, pixels, labels):
    bf16, images = has_bf16(DEVICE), dataset.splits["train"]
    with computing_on(DEVICE, bf16):
        torch.manual_seed(plan.seed)
        model = Model.create(plan.card)
        initialize(model, plan.recipe.init, images, None, DEVICE)
        began = now()
        fit_stem(model, images, DEVICE)  # once more, on the clock
        whitening = now() - began
        training = fit(model, plan, dataset, Team(DEVICE), Run(None), None, bf16)[-1]["seconds"]
        began = now()
        network = folded(model).network
        with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
            answers = [views(network, model.prepare(batch)) for batch in pixels.split(2500)]
    guesses = [torch.cat(logits).argmax(1) for logits in zip(*answers, strict=True)]
    one, six = ((guess == labels).float().mean().item() for guess in guesses)
    return Lap(whitening, training, now() - began, one, six)


def now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def views(network, x):
    """The logits of the images as they are, and those summed with their mirror images and two diagonal shifts."""

    def logits(view):
        return network(view.contiguous(memory_format=torch.channels_last)).float()

    padded = F.pad(x, (1, 1, 1, 1), "reflect")
    single = logits(x)
    total = 2 * (single + logits(x.flip(3)))
    for shifted in padded[:, :, :-2, :-2], padded[:, :, 2:, 2:]:
        total += logits(shifted) + logits(shifted.flip(3))
    return single, total


def cache_settings(folder):
    return {name: str(folder / name.lower()) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "NIN_CACHE")}


def attempt(part):
    """One part's failure is worth reporting, and need not cost the others."""
    try:
        part()
    except (Exception, SystemExit):
        traceback.print_exc(file=sys.stdout)
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a folder of CIFAR-10. Without it, only single steps are timed")
    parser.add_argument("--epochs", type=int, nargs="+", default=[9, 10, 11, 12], help="lengths to try for 94%%")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--caches", type=Path, help="a folder in which to keep compiled code for the next time")
    parser.add_argument("--compile", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA GPU. gpu_compile.py compiles the kernels without one.")
    if arguments.compile is not None:
        stepper(*COMPILED[arguments.compile], kernels.Job(graphed=True))()
        return

    import triton

    print(f"{torch.cuda.get_device_name()}, {cores()} cores, {platform.platform()}")
    print(f"nin {nin.__version__}, PyTorch {torch.__version__}, Triton {triton.__version__}, CUDA {torch.version.cuda}")
    log.setLevel("WARNING")
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch, fastest_convolutions(DEVICE):
        caches = arguments.caches or Path(scratch)
        os.environ.update(cache_settings(caches), NIN_KERNELS="on")
        compile_side_by_side(caches)
        for case in CASES:
            attempt(partial(compare, case))
        if arguments.data:
            attempt(partial(race, arguments.data, arguments.epochs, arguments.seeds))
    print(f"All of this took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
