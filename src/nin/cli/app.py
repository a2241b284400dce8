"""The table of commands."""

from collections.abc import Callable
from typing import Annotated

import typer

from nin import __version__
from nin.cli import convert, describe, predict, train

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _version(asked: bool) -> None:
    if asked:
        print(f"nin {__version__}")
        raise typer.Exit


@app.callback()
def _nin(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Network In Network: train a small image classifier, see where it looked, and ship it as one file."""


_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": train.demo,
    "train": train.train,
    "eval": describe.evaluate,
    "predict": predict.predict,
    "explain": predict.explain,
    "inspect": describe.inspect,
    "summary": describe.summary,
    "export": convert.export,
    "import": convert.import_keras,
    "reproduce": train.reproduce,
}
for _name, _command in _COMMANDS.items():
    app.command(_name, short_help=_command.__doc__)(_command)
