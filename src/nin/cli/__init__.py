"""The `nin` command: argument parsing and printing. Heavy imports wait inside the commands."""

import sys

from nin.console import plain
from nin.errors import NinError


def main() -> None:
    from nin.cli.app import app

    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="nin")
    except NinError as error:
        print(f"error: {plain(error)}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        print(f"error: {error.strerror or error}{f': {error.filename}' * bool(error.filename)}", file=sys.stderr)
        sys.exit(2)
