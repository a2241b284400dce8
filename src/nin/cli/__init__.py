"""The `nin` command: argument parsing and printing. Heavy imports wait inside the commands."""

import os
import sys
from pathlib import Path

from nin.console import plain
from nin.errors import LayoutError, NinError


def main() -> None:
    from nin.cli.app import app

    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # the caller has closed it
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")
    try:
        app(prog_name="nin")
    except LayoutError as error:
        if sys.argv[1] in ("train", "inspect", "eval") and error.data in sys.argv[2:]:
            error.command = ["nin", *sys.argv[1:]]
        print("error:", "\n".join(map(plain, error.lines())), file=sys.stderr)
        sys.exit(error.exit_code)
    except NinError as error:
        print(f"error: {plain(error)}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        print(f"error: {error.strerror or error}{f': {error.filename}' * bool(error.filename)}", file=sys.stderr)
        sys.exit(2)
