"""The commands that change a model's format: `export` and `import`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import nin
from nin.cli.options import Json, Model, option
from nin.cli.outputs import check_output
from nin.cli.printing import print_json
from nin.errors import InputError


def export(
    model: Model,
    file: Annotated[
        Path, Argument(metavar="FILE", help="Its name gives the format: .onnx, .html, .h5 (Keras) or .safetensors.")
    ],
    int8: Annotated[bool, option("Quantise the ONNX file. Needs --data.", "--int8")] = False,
    data: Annotated[str | None, option("Images to measure ranges and the change in accuracy on.")] = None,
    json: Json = False,
) -> None:
    """Write a model as ONNX, as a page that runs it, or for Keras."""
    check_output(file, model, [data] if data else [], lambda path: path.name != "checkpoint.safetensors")
    facts = nin.load(model, "cpu").export(file, int8=int8, data=data)
    if json:
        print_json({"path": str(file), "bytes": file.stat().st_size} | facts)
        return
    print(f"Wrote {file} ({file.stat().st_size / 1e6:.2f} MB)")
    if int8:
        print(f"{facts['int8_layers']} layers are in int8, and {facts['float_layers']} stay in float32")
        before, after = facts["accuracy"], facts["int8_accuracy"]
        print(
            f"Accuracy on {facts['count']:,} {facts['which']}: "
            f"{before:.2%} in float32, {after:.2%} in int8 ({100 * (after - before):+.2f} points)"
        )
    elif facts:
        print(f"Checked: its probabilities are within {facts['largest_difference']:.0e} of the model's")


def import_keras(
    source: Annotated[Path, Argument(metavar="KERAS_FILE", help="A .h5 or .keras file.")],
    out: Annotated[Path, Argument(metavar="OUT.safetensors")],
    dataset: Annotated[
        str | None, option("The named set that it was trained on, standardised.", metavar="NAME")
    ] = None,
    mean: Annotated[str | None, option("What was subtracted from 0..255 pixels.", metavar="R,G,B")] = None,
    std: Annotated[str | None, option("What they were then divided by.", metavar="R,G,B")] = None,
    classes: Annotated[str | None, option("The class names, in the network's order.", metavar="A,B,...")] = None,
) -> None:
    """Read a NIN that Keras saved. No code from the file is run."""
    names = None if classes is None else [name.strip() for name in classes.split(",")]
    nin.import_keras(source, out, dataset=dataset, mean=_numbers(mean), std=_numbers(std), classes=names)
    print(f"Wrote {out}")


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{text!r} is not a list of numbers, such as 125.3,123,113.9.") from None
