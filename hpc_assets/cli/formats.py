"""Rows on standard output, for a reader, a spreadsheet or a program."""

import sys
import textwrap
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

from pydantic_core import to_json
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hpc_assets.errors import StudyError
from hpc_assets.export.delimited import Rows, write_delimited

_MOST_TABLE_ROWS = 200


def wrapped(text: str, indent: int = 0, hanging: int = 0) -> str:
    """Paths and ids stay whole, so that they can be copied."""
    first, rest = " " * indent, " " * (indent + hanging)
    wrapper = textwrap.TextWrapper(100, first, rest, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.splitlines()))


def write_table(names: Sequence[str], rows: Rows) -> None:
    shown = list(islice(rows, _MOST_TABLE_ROWS + 1))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, name in enumerate(names):
        is_text = any(isinstance(row[position], str) for row in shown)
        table.add_column(Text(name), justify="left" if is_text else "right", overflow="fold")
    for row in shown[:_MOST_TABLE_ROWS]:
        table.add_row(*(Text(_short(value)) for value in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
    if len(shown) > _MOST_TABLE_ROWS:
        print(f"These are the first {_MOST_TABLE_ROWS} rows. Use --format csv or json for all.")


def write_csv(names: Sequence[str], rows: Rows) -> None:
    write_delimited(sys.stdout, names, rows)


def write_json(names: Sequence[str], rows: Rows) -> None:
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise StudyError(f"JSON needs distinct column names. Rename with AS: {', '.join(repeated)}")
    print("[", end="")
    for number, row in enumerate(rows):
        values = (float(value) if isinstance(value, Decimal) else value for value in row)
        record = to_json(
            dict(zip(names, values, strict=True)), inf_nan_mode="null", bytes_mode="hex"
        )
        print(",\n" if number else "\n", record.decode(), sep="", end="")
    print("\n]")


WRITERS: dict[str, Callable[[Sequence[str], Rows], None]] = {
    "table": write_table,
    "csv": write_csv,
    "json": write_json,
}


def _short(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_short, value[:8]))}{', ...' if len(value) > 8 else ''}]"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.1f}"
    return "" if value is None else str(value)
