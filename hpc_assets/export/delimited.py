"""Rows as CSV or TSV, which a spreadsheet may open."""

import csv
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, TextIO

Rows = Iterable[Sequence[Any]]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_delimited(file: TextIO, names: Sequence[str], rows: Rows, delimiter: str = ",") -> None:
    # Python 3.11 quotes a cell's carriage return only if the rows end in one.
    lines = SimpleNamespace(write=lambda line: file.write(line.removesuffix("\r\n") + "\n"))
    writer = csv.writer(lines, delimiter=delimiter, lineterminator="\r\n")
    writer.writerow(map(_not_a_formula, names))
    writer.writerows(map(_not_a_formula, row) for row in rows)


def _not_a_formula(value: Any) -> Any:
    """A spreadsheet would run an id such as `=1+1`. An apostrophe keeps it text."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
