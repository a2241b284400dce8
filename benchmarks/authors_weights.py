"""Test the Caffe model zoo's CIFAR-10 weights in `nin-caffe`, behind our own GCN and ZCA.

The weights are an .npz of OIHW kernels and biases, in the order of the layers.
"""

import argparse
import time

import numpy as np
import torch

from nin.data.dataset import load
from nin.data.sources import open_source
from nin.devices import choose_device
from nin.inference.classifier import Classifier
from nin.inference.torch_engine import TorchEngine
from nin.models.card import Card
from nin.models.model import Model
from nin.models.table import ARCHITECTURES
from nin.training.initialize import fit_preprocessing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("weights")
parser.add_argument("data")
arguments = parser.parse_args()

listing = open_source(arguments.data)
model = Model.create(Card(architecture=ARCHITECTURES["nin-caffe"], classes=listing.classes, preprocessing="gcn-zca"))
images, start = load(listing, (32, 32)).splits["train"], time.perf_counter()
fit_preprocessing(model, images, torch.device("cpu"))
print(f"ZCA fitted in {time.perf_counter() - start:.1f} s")
arrays = map(torch.from_numpy, np.load(arguments.weights).values())
model.network.load_state_dict(dict(zip(model.network.state_dict(), arrays, strict=True)))
print(Classifier(TorchEngine(model, choose_device())).evaluate(listing).headline())
