"""Model files: safetensors, ONNX and Keras."""

import os
from pathlib import Path

from nin.errors import InputError

MODEL_FILE = "model.safetensors"
ASSETS = Path(__file__).parents[1] / "assets"


def shipped() -> list[str]:
    return sorted(path.stem for path in ASSETS.glob("*.safetensors"))


def locate(model: str | os.PathLike) -> Path:
    """The file that MODEL stands for: itself, a run folder's, or a shipped model's."""
    path = Path(model).expanduser()
    if path.is_file():
        return path
    if (path / MODEL_FILE).is_file():
        return path / MODEL_FILE
    if (path / "settings.json").is_file():
        raise InputError(f"The run {path} has not finished, so it has no model. Go on with it by `nin train --resume`.")
    if model in shipped():
        return ASSETS / f"{model}.safetensors"
    cause = f"has no {MODEL_FILE}" if path.is_dir() else "does not exist"
    names = "".join(f", or {name}" for name in shipped())
    raise InputError(f"{model} {cause}. Pass a run folder, a .safetensors or .onnx file{names}.")
