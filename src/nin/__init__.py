"""Network In Network: train a small image classifier fast, see where it looked, and ship it as one file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from nin import layers
    from nin.data.images.decode import read_image
    from nin.data.inspection import inspect
    from nin.errors import ImageError, InputError, NinError, TrainingError
    from nin.formats.keras_import import import_keras
    from nin.inference.classifier import Classifier, load
    from nin.inference.prediction import Failure, Prediction
    from nin.models.network import create_model
    from nin.models.summary import summarize
    from nin.training.train import train

__all__ = [
    "Classifier",
    "Failure",
    "ImageError",
    "InputError",
    "NinError",
    "Prediction",
    "TrainingError",
    "create_model",
    "import_keras",
    "inspect",
    "layers",
    "load",
    "read_image",
    "summarize",
    "train",
]

# Each name is imported when it is first used, so that `import nin` does not wait for PyTorch.
_HOMES = {
    "data.images.decode": ("read_image",),
    "data.inspection": ("inspect",),
    "errors": ("ImageError", "InputError", "NinError", "TrainingError"),
    "formats.keras_import": ("import_keras",),
    "inference.classifier": ("Classifier", "load"),
    "inference.prediction": ("Failure", "Prediction"),
    "models.network": ("create_model",),
    "models.summary": ("summarize",),
    "training.train": ("train",),
}


def __getattr__(name: str) -> Any:
    if name in ("layers", "kernels"):
        return import_module(f"nin.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"nin.{home}"), name)
    raise AttributeError(f"module 'nin' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
