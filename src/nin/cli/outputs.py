"""No output ever takes the place of an input."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from nin.errors import InputError
from nin.formats import locate


def check_output(
    output: Path, model: str, data: Iterable[str | Path], is_earlier_output: Callable[[Path], bool]
) -> None:
    """Refuse to replace the model, a file of its run, an image, or anything among the data but an earlier output."""
    from nin.data.sources.tree import has_image_suffix

    if has_image_suffix(output.name):
        raise InputError(f"{output} is an image, by its name. Choose another for the file to write.")
    if not output.is_file():
        return
    model_file = locate(model)
    inputs = [model_file, *(Path(path).expanduser() for path in data)]
    if (model_file.parent / "settings.json").is_file():
        inputs.append(model_file.parent)
    for path in filter(Path.exists, inputs):
        if output.samefile(path):
            raise InputError(f"{output} is one of this command's inputs. Choose another name for the file to write.")
        if _lies_in(output, path) and not is_earlier_output(output):
            raise InputError(f"{output} is one of the files in {path}. Choose another name for the file to write.")


def _lies_in(file: Path, folder: Path) -> bool:
    """By the name that it was given, or by where that leads."""
    places = (*Path(os.path.normpath(file.absolute())).parents, *file.resolve().parents)
    return any(place.is_dir() and place.samefile(folder) for place in places)
