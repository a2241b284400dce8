"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Data = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="Class folders, a zip, a table, parquet, .npz, CIFAR, IDX or SVHN files; "
        "or cifar10, cifar100, mnist, fashion-mnist or svhn.",
    ),
]
Model = Annotated[str, Argument(metavar="MODEL", help="A run folder, a .safetensors or .onnx file, or cifar10.")]
Images = Annotated[list[Path], Argument(metavar="PATH...", help="Image files, and folders of them.", readable=False)]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default, a GPU if there is one.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def option(help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help, show_default=False, **settings)


Labels = Annotated[str | None, option("The table's column of labels.", metavar="COLUMN")]
Groups = Annotated[
    str | None,
    option("The column of patients, clips or the like, which a split keeps whole; or none.", metavar="COLUMN"),
]
LabelPattern = Annotated[
    str | None, option("Its bracket finds the label in each path below DATA, as in '(cat|dog)'.", metavar="REGEX")
]
GroupPattern = Annotated[str | None, option("Its bracket finds the group in each path below DATA.", metavar="REGEX")]
Exclude = Annotated[
    list[str] | None, option("Leave out the files or folders with this path or name. May be repeated.", metavar="GLOB")
]
MultiLabel = Annotated[
    bool | None,
    option("An image may have several labels, or none; or a cell is one label.", "--multi-label/--single-label"),
]
