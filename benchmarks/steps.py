"""A training step's rate (forward, backward, SGD), with our kernels and with the same network in stock PyTorch."""

import argparse
import statistics
from contextlib import nullcontext

import torch
from common import keras_rate, seconds

import nin
from nin import kernels
from nin.devices import choose_device, has_bf16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("archs", nargs="*", default=["nin", "nin-bn", "nin-fast"])
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--size", type=int, default=32)
parser.add_argument("--compile", action="store_true", help="time torch.compile too, which needs a C++ compiler")
parser.add_argument("--keras-python", help="an interpreter that has Keras and TensorFlow")
arguments = parser.parse_args()
device = choose_device()


def stepper(arch, plain=True, compiled=False):
    net = nin.create_model(arch, size=arguments.size).to(device, memory_format=torch.channels_last)
    shape = (arguments.batch_size, net.architecture.channels, *net.architecture.size)
    x = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
    y = torch.randint(10, shape[:1], device=device)
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.001, 0.9)
    forward = torch.compile(net) if compiled else net

    def step():
        autocast = torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device))
        with autocast, kernels.plain_modules() if plain else nullcontext():
            loss = torch.nn.functional.cross_entropy(forward(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def rates(steps, rounds):
    """Medians over rounds in which the contenders take turns, since a machine's speed drifts."""
    times = [[seconds(step, 0.5) for step in steps.values()] for _ in range(rounds)]
    return {name: arguments.batch_size / statistics.median(own) for name, *own in zip(steps, *times, strict=True)}


stock = {
    arch: {"eager": stepper(arch)} | ({"compiled": stepper(arch, compiled=True)} if arguments.compile else {})
    for arch in arguments.archs
}
untouched = {arch: rates(steps, 1) for arch, steps in stock.items()}  # while the allocator is as PyTorch finds it
with kernels.keeping_freed_memory():
    for arch, steps in stock.items():
        tuned = rates(steps | {"ours": stepper(arch, plain=False)}, 3)
        ours = tuned.pop("ours")
        peers = untouched[arch] | {f"{name} with our allocator setting": value for name, value in tuned.items()}
        listed = ", ".join(f"{name} {value:.0f}" for name, value in peers.items())
        print(f"{arch}: {ours:.0f} images/s, {ours / max(peers.values()):.2f} times the best of: {listed}", flush=True)
if arguments.keras_python:
    print(f"Keras, nin: {keras_rate(arguments.keras_python):.0f} images/s")
