"""`--backbone` against plain fine-tuning of a network, for the same time, on the same images.

The plain loop is timm's classifier with a new linear layer, AdamW on a cosine schedule, and random crops. It takes the
same backbone, or ResNet-18 beside `auto`.
"""

import argparse
import logging
import math
import time

import numpy as np
import timm
import torch
import torch.nn.functional as F

import nin
from nin.data.dataset import load, typical_size
from nin.data.sources import open_source
from nin.models.table import on_backbone
from nin.training.plan import choose_size

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--backbone", default="resnet18.a1_in1k")
parser.add_argument(
    "--per-class", type=int, default=25, help="training images; the test images are others, or the test split's"
)
parser.add_argument("--test-images", type=int, default=1000)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
parser.add_argument("--rates", type=float, nargs="*", default=[3e-4, 1e-3], help="for the plain loop")
arguments = parser.parse_args()
logging.getLogger("nin").setLevel(logging.ERROR)

listing = open_source(arguments.data)
peer = "resnet18.a1_in1k" if arguments.backbone == "auto" else arguments.backbone
size = choose_size(typical_size(listing), on_backbone(peer), 1, torch.device("cpu"))
splits = load(listing, size if listing.parts["train"].files else typical_size(listing), 3).splits
images = splits["train"]


def plain(x, y, x_test, y_test, budget, rate):
    start = time.perf_counter()
    net = timm.create_model(peer, True, num_classes=len(listing.classes)).to(memory_format=torch.channels_last)
    mean, deviation = (255 * torch.tensor(net.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))

    def prepared(pixels):
        return (
            F.interpolate(torch.from_numpy(pixels).permute(0, 3, 1, 2).float(), size, mode="bilinear") - mean
        ) / deviation

    optimizer, margin = torch.optim.AdamW(net.parameters(), rate), size[0] // 16
    while (done := (time.perf_counter() - start) / budget) < 1:
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
        index, (top, left) = torch.randperm(len(x))[:32].numpy(), torch.randint(2 * margin + 1, (2,))
        batch = F.pad(prepared(x[index]), (margin,) * 4)[..., top : top + size[0], left : left + size[1]]
        optimizer.zero_grad()
        F.cross_entropy(net(batch), torch.from_numpy(y[index])).backward()
        optimizer.step()
    with torch.no_grad():
        answers = [net.eval()(prepared(chunk)).argmax(1).numpy() for chunk in np.array_split(x_test, 20)]
    return np.mean(np.concatenate(answers) == y_test)


rows = []
for seed in arguments.seeds:
    order = np.random.default_rng(seed).permutation(len(images))
    chosen = np.concatenate([order[images.labels[order] == c][: arguments.per_class] for c in np.unique(images.labels)])
    others = order[~np.isin(order, chosen)][: arguments.test_images]
    train, test = ((images.pixels(index), images.labels[index]) for index in (chosen, others))
    if held := splits.get("test"):
        index = np.random.default_rng(seed).permutation(len(held))[: arguments.test_images]
        test = held.pixels(index), held.labels[index]
    start = time.perf_counter()
    model = nin.train(*train, backbone=arguments.backbone, val=0, seed=seed, device="cpu")
    took = time.perf_counter() - start
    torch.manual_seed(seed)
    rows.append([took, model.evaluate(*test).accuracy, *(plain(*train, *test, took, rate) for rate in arguments.rates)])
    print(f"seed {seed}:", np.round(rows[-1], 3), flush=True)
took, ours, *theirs = np.mean(rows, 0)
print(
    f"{took:.0f} s each. nin {ours:.1%};",
    ", ".join(f"plain at {r:g} {a:.1%}" for r, a in zip(arguments.rates, theirs, strict=True)),
)
