"""The model file: tensors, and the card as JSON in the header. Reading it runs no code from it."""

from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.torch
import torch
import xxhash

from nin.errors import InputError, some
from nin.files import write_whole
from nin.models.card import Card
from nin.models.model import Model
from nin.models.network import Network

_SEEN = "seen."
_OTHER_FORMATS = (".onnx", ".h5", ".keras")
_MAX_HEADER_BYTES = 100_000_000  # as the format has it


class _Header(msgspec.Struct):
    metadata: dict[str, str] | None = msgspec.field(default=None, name="__metadata__")


def save_model(model: Model, path: Path, half: bool = False) -> None:
    """With `half`, convolution weights are stored in 16 bits, which halves the file."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"`save` writes safetensors, which {path} is not the name of. Use `export` for other formats.")
    tensors = {name: t.detach().cpu().contiguous() for name, t in model.state_dict().items()}
    tensors = {name: t.half() if half and t.ndim == 4 else t for name, t in tensors.items()}
    tensors |= {_SEEN + split: torch.from_numpy(keys.view(np.int64).copy()) for split, keys in model.seen.items()}
    write_whole(path, safetensors.torch.save(tensors, model.card.to_metadata() | {"checksum": checksum(tensors)}))


def load_model(path: Path) -> Model:
    if path.suffix.lower() in _OTHER_FORMATS:
        remedy = (
            "Pass the model that it was exported from" if path.suffix == ".onnx" else "Convert it with `nin import`"
        )
        raise InputError(f"{path} is not a .safetensors model, which this needs. {remedy}.")
    try:
        tensors, metadata = read_tensors(path)
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is damaged, or is not a model file ({error}). Copy or train it again.") from None
    card = Card.from_metadata(metadata, path)
    if "checksum" in metadata and metadata["checksum"] != checksum(tensors):
        raise InputError(f"{path} is damaged: its tensors do not match their checksum. Copy it again.")
    seen = {name.removeprefix(_SEEN): tensors.pop(name) for name in list(tensors) if name.startswith(_SEEN)}

    with torch.device("meta"):  # the card may describe any size; nothing is allocated until the file agrees
        expected = Model(card, Network(card.architecture)).state_dict()
    wrong = [name for name in expected | tensors if name not in expected or name not in tensors]
    wrong = wrong or [name for name, t in tensors.items() if t.shape != expected[name].shape or not _is_finite(t)]
    wrong += [_SEEN + name for name, t in seen.items() if t.dtype != torch.int64 or t.ndim != 1]
    if wrong:
        raise InputError(f"{path} is damaged: tensors are missing, misshapen or not finite ({some(wrong, 3)}).")
    with torch.random.fork_rng([]):
        model = Model(card, Network(card.architecture))
    model.load_state_dict(tensors)
    model.seen = {name: t.numpy().view(np.uint64) for name, t in seen.items()}
    return model.eval()


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """A file's tensors and metadata. The library's own reader takes only paths that are UTF-8."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_BYTES:
            raise ValueError("it does not begin with a header")
        header = msgspec.json.decode(file.read(length), type=_Header)
    return safetensors.torch.load(path.read_bytes()), header.metadata or {}


def checksum(tensors: dict[str, torch.Tensor]) -> str:
    """XXH3-64 of the tensors' bytes, in the order of their names."""
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _is_finite(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float32, torch.float16, torch.int64) and bool(tensor.isfinite().all())
