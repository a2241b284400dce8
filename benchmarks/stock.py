"""The obvious way to do each of nin's jobs with stock PyTorch and torchvision, on the same network."""

import hashlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms

from nin import kernels
from nin.devices import has_bf16
from nin.models.network import build
from nin.parallel import cores


def network(spec):
    return build(spec).to(memory_format=torch.channels_last)


def transform(spec, *augmentations):
    grey = [transforms.Grayscale()] * (spec.channels == 1)
    return transforms.Compose([transforms.Resize(spec.size), *grey, *augmentations, transforms.ToTensor()])


def inspect(folder):
    """Decode every file, and hash it and a thumbnail of it to find duplicates."""

    def one(sample):
        image = datasets.folder.pil_loader(sample[0])
        return image.size, hashlib.md5(Path(sample[0]).read_bytes()).digest(), image.resize((8, 8)).tobytes()

    with ThreadPoolExecutor(cores()) as pool:
        return Counter(pool.map(one, datasets.ImageFolder(folder).samples))


@kernels.plain_modules()
def train(spec, data, epochs, batch_size, muon=True):
    """`data` is a folder, or arrays of images and labels. With `muon`, PyTorch's own takes the filters.

    That multiplies in bfloat16, which is very slow on a processor without it, so there the cheaper SGD takes them all.
    """
    muon = muon and has_bf16(torch.device("cpu"))
    if isinstance(data, tuple):
        images = TensorDataset(torch.from_numpy(data[0]).permute(0, 3, 1, 2) / 255, torch.from_numpy(data[1]))
    else:
        images = datasets.ImageFolder(data, transform(spec, transforms.RandomAffine(8, (0.08, 0.08), (0.9, 1.1))))
    net = network(spec)
    convolutions = [m for m in net.modules() if isinstance(m, torch.nn.Conv2d) and m is not net.class_layer]
    filters = {m.weight: _rows(m.weight.detach()) for m in convolutions if muon and m.weight.requires_grad}
    optimizers = [torch.optim.SGD([p for p in net.parameters() if p.requires_grad and p not in filters], 0.001, 0.9)]
    optimizers += [torch.optim.Muon(filters.values())] if filters else []
    for _ in range(epochs):
        for x, y in DataLoader(images, batch_size, shuffle=True):
            with torch.autocast("cpu", enabled=has_bf16(x.device)):
                loss = F.cross_entropy(net(x.contiguous(memory_format=torch.channels_last)), y)
            net.zero_grad()
            loss.backward()
            for weight, matrix in filters.items():
                matrix.grad = _rows(weight.grad)
            for optimizer in optimizers:
                optimizer.step()


def _rows(filters):
    return filters.permute(0, 2, 3, 1).flatten(1)


@kernels.plain_modules()
@torch.inference_mode()
def classify(spec, folder):
    net = network(spec).eval()
    for x, _ in DataLoader(datasets.ImageFolder(folder, transform(spec)), 64):
        net(x.contiguous(memory_format=torch.channels_last)).softmax(1)


@kernels.plain_modules()
def explain(spec, paths, out):
    """Grad-CAM at the class layer's input, blended over each image and saved."""
    net, seen = network(spec).eval(), []
    net.class_layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for i, path in enumerate(paths):
        image = Image.open(path).convert("RGB")
        (grad,) = torch.autograd.grad(net(transform(spec)(image)[None]).max(), features := seen.pop())
        heat = (grad.mean((2, 3), keepdim=True) * features).sum(1, keepdim=True).relu().detach()
        heat = F.interpolate(heat / (heat.max() + 1e-9), image.size[::-1], mode="bilinear")[0, 0].numpy()
        colours = Image.fromarray(matplotlib.colormaps["jet"](heat, bytes=True)[..., :3])
        Image.blend(image, colours, 0.5).save(out / f"{i}.png")


@kernels.plain_modules()
def export(spec, path):
    example = (torch.zeros(2, spec.channels, *spec.size),)
    torch.onnx.export(network(spec).eval(), example, path, dynamic_shapes=({0: "n"},), verbose=False)


def zca(images):
    rows = images.reshape(len(images), -1).astype(np.float32)
    rows -= rows.mean(0)
    variances, directions = np.linalg.eigh(rows.T @ rows / len(rows))
    return directions / np.sqrt(variances.clip(0) + 0.1) @ directions.T
