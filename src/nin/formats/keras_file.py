"""The layers and weights in a Keras file: `.h5` from Keras 2 or 3, or `.keras`. Only JSON and arrays are read."""

import io
import json
import math
import pickle
import re
import subprocess
import sys
import zipfile
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from nin.errors import InputError

MAX_BYTES = 2 << 30
_SECONDS, _BYTES_A_SECOND = 15, 10 << 20  # that reading may take
_READER = "import sys; sys.path[:] = sys.argv[2:]; from nin.formats.keras_file import answer; answer(sys.argv[1])"


@dataclass(frozen=True)
class Layer:
    kind: str
    config: dict[str, Any]
    weights: list[np.ndarray]

    def refusal(self, why: str = "it is not a layer of a NIN") -> InputError:
        return InputError(f"Cannot import the layer {self.config.get('name')!r} ({self.kind}): {why}.")


def read_keras(path: Path) -> tuple[list[Layer], list[str] | None]:
    """The layers in order, and the class names if nin wrote the file.

    On a damaged file the HDF5 library can crash, or loop where no signal reaches it. So another process reads.
    """
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file. Pass a .h5 or .keras model.")
    limit = _SECONDS + path.stat().st_size // _BYTES_A_SECOND
    try:
        reader = subprocess.run([sys.executable, "-c", _READER, path, *sys.path], capture_output=True, timeout=limit)
    except subprocess.TimeoutExpired:
        raise InputError(f"{path} is damaged: reading it had not ended after {limit} seconds.") from None
    if reader.returncode:
        reason = reader.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it crashed the HDF5 library"
        raise InputError(f"{path} is damaged, or is not a Keras model ({reason}).")
    outcome = pickle.loads(reader.stdout)  # `answer` made these bytes, of JSON values and arrays
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def answer(path: str) -> None:
    """What the other process runs."""
    try:
        outcome: object = _read(Path(path))
    except InputError as error:
        outcome = error
    sys.stdout.buffer.write(pickle.dumps(outcome))


def _read(path: Path) -> tuple[list[Layer], list[str] | None]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 30} GiB.")
            entries = _chain(json.loads(archive.read("config.json")))
            content = io.BytesIO(archive.read("model.weights.h5"))
        with h5py.File(content, "r") as file:
            _check_storage(file, path)
            filed, layers = _by_class(file), []
            for kind, config in entries:
                waiting = filed[kind.lower()]
                group = waiting.popleft() if waiting else {}
                layers.append(Layer(kind, config, [np.asarray(group[str(i)], np.float32) for i in range(len(group))]))
            return layers, None
    with h5py.File(path, "r") as file:
        _check_storage(file, path)
        if "model_config" not in file.attrs:
            raise InputError(f"{path} holds weights but no network. Save the whole model with `model.save`.")
        layers = []
        for kind, config in _chain(json.loads(file.attrs["model_config"])):
            group = file["model_weights"].get(config["name"])
            names = [] if group is None else group.attrs["weight_names"]
            layers.append(Layer(kind, config, [np.asarray(group[name], np.float32) for name in names]))
        return layers, json.loads(file.attrs.get("nin_classes", "null"))


def _by_class(file: h5py.File) -> dict[str, deque[h5py.Group]]:
    """The weights of each class's layers, in order: conv2d, conv2d_1 and so on. TensorFlow 2.13 skips numbers."""
    found = []

    def visit(name: str) -> None:  # on Windows, that version joined the names with backslashes
        if match := re.fullmatch(r"(?:layers|_layer_checkpoint_dependencies)[/\\](\w+?)(?:_(\d+))?[/\\]vars", name):
            found.append((match[1].replace("_", ""), int(match[2] or 0), name))

    file.visit(visit)
    filed = defaultdict[str, deque[h5py.Group]](deque)
    for kind, _, name in sorted(found):
        filed[kind].append(file[name])
    return filed


def _check_storage(file: h5py.File, path: Path) -> None:
    """HDF5 can point at other files, and can declare arrays far larger than itself."""
    links: list[tuple[str, Any]] = []
    file.visititems_links(lambda *item: links.append(item))
    arrays = [file[name] for name, link in links if isinstance(link, h5py.HardLink)]
    arrays = [array for array in arrays if isinstance(array, h5py.Dataset)]
    if any(not isinstance(link, h5py.HardLink) for _, link in links) or any(a.external or a.is_virtual for a in arrays):
        raise InputError(f"{path} refers to other files, which a Keras model does not.")
    if sum(math.prod(a.shape or ()) * max(4, a.dtype.itemsize) for a in arrays) > MAX_BYTES:
        raise InputError(f"{path} declares more than the limit of {MAX_BYTES >> 30} GiB of weights.")


def _chain(model: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Each layer's class and settings, provided that each takes the output of the one before."""
    entries = model["config"] if isinstance(model["config"], list) else model["config"]["layers"]
    for before, entry in zip(entries, entries[1:], strict=False):  # noqa: RUF007
        calls = entry.get("inbound_nodes")
        if calls is not None and (len(calls) != 1 or _inputs(calls) != [before["config"]["name"]]):
            raise Layer(entry["class_name"], entry["config"], []).refusal(
                "a NIN is one chain of layers, without branches"
            )
    return [(entry["class_name"], entry["config"]) for entry in entries]


def _inputs(node: Any) -> list[str]:
    """The layers named in a call's record: Keras 2 and 3 both write each as [name, node, tensor, ...]."""
    if isinstance(node, list) and len(node) >= 3 and isinstance(node[0], str) and isinstance(node[1], int):
        return [node[0]]
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [name for child in children for name in _inputs(child)]
