"""A training step's rate (forward, backward, SGD), with our kernels and with the same network in stock PyTorch."""

import argparse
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


def rate(arch, compiled=False):
    net = nin.create_model(arch, size=arguments.size).to(device, memory_format=torch.channels_last)
    shape = (arguments.batch_size, net.architecture.channels, *net.architecture.size)
    x = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
    y = torch.randint(10, shape[:1], device=device)
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.001, 0.9)
    forward = torch.compile(net) if compiled else net

    def step():
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device)):
            loss = torch.nn.functional.cross_entropy(forward(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return len(x) / seconds(step, 3)


rates = {arch: {} for arch in arguments.archs}
# Stock first, while the allocator is still as PyTorch finds it.
for name, memory in (("stock", nullcontext), ("stock with our allocator setting", kernels.keeping_freed_memory)):
    with kernels.plain_modules(), memory():
        for arch in arguments.archs:
            rates[arch][name] = rate(arch)
            if arguments.compile:
                rates[arch][f"compiled {name}"] = rate(arch, compiled=True)
with kernels.keeping_freed_memory():
    for arch, stock in rates.items():
        ours = rate(arch)
        peers = ", ".join(f"{name} {value:.0f}" for name, value in stock.items())
        print(f"{arch}: {ours:.0f} images/s, {ours / max(stock.values()):.2f} times the best of: {peers}")
if arguments.keras_python:
    print(f"Keras, nin: {keras_rate(arguments.keras_python):.0f} images/s")
