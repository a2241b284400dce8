"""Results on stdout."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from nin.console import plain


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False))


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """The first `text_columns` are set to the left, and the others to the right."""
    from rich.cells import cell_len

    lines = [list(heading), *([f"{c:,}" if isinstance(c, int) else plain(c) for c in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (
            cell + gap if i < text_columns else gap + cell for i, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        )
        print("  ".join(cells).rstrip())


def spreadsheet_text(text: str) -> str:
    """A CSV cell that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
