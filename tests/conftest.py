import os

import pytest
import torch
from helpers import SMALL, SMALL_TOML, write_blobs
from hypothesis import settings

import nin

os.environ["KERAS_BACKEND"] = "torch"
os.environ["KERAS_TORCH_DEVICE"] = "cpu"  # it is a reference, and on a GPU it would round to TF32
if not torch.cuda.is_available():  # the GPU's kernels then run on the CPU, in Triton's interpreter
    os.environ["TRITON_INTERPRET"] = "1"
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    os.environ["NIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["KERAS_HOME"] = str(tmp_path_factory.mktemp("keras"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_blobs(tmp_path_factory.mktemp("photos"), 120, size=(24, 40))


@pytest.fixture(scope="session")
def run(photos, tmp_path_factory):
    """A finished run on `photos`."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    nin.train(photos, out=folder, arch=SMALL, epochs=6, val=0.25, device="cpu")
    return folder


@pytest.fixture(scope="session")
def small_toml(tmp_path_factory):
    """A small network of the classic kind: no batch norm, dropout, and a ReLU before the mean."""
    path = tmp_path_factory.mktemp("specs") / "small.toml"
    path.write_text(SMALL_TOML)
    return path
