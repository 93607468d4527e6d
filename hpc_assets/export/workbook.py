"""Rows as an Excel sheet, in which text stays text."""

import math
import tempfile
from collections.abc import Sequence
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

from hpc_assets.errors import StudyError
from hpc_assets.export.delimited import Rows

MAX_ROWS = 1_048_575
"""Below the header."""
MAX_COLUMNS = 16_384
MAX_CHARACTERS = 32_767

_MAX_WHOLE = 10**15
"""Excel shows the digits after the fifteenth as zeros."""
_INSTEAD = "Export it to .parquet or .csv instead."


class _Exact(float):
    """XlsxWriter prints 16 digits, and a double may need 17."""

    def __format__(self, _: str) -> str:
        return repr(self)


def refuse_oversized(names: Sequence[str], n_rows: int, rows: Rows) -> None:
    """XlsxWriter would cut off what does not fit."""
    sizes = ("rows", n_rows, MAX_ROWS), ("columns", len(names), MAX_COLUMNS)
    for what, count, most in sizes:
        if count > most:
            raise StudyError(
                f"The table has {count:,} {what}, and Excel takes {most:,}. {_INSTEAD}"
            )
    for number, row in enumerate(rows, 1):
        for name, cell in zip(names, map(_cell, row), strict=True):
            # Excel counts in UTF-16.
            if isinstance(cell, str) and (n := len(cell.encode("utf-16-le")) // 2) > MAX_CHARACTERS:
                raise StudyError(
                    f"`{name}` has {n:,} characters in row {number:,}, and a cell in Excel takes "
                    f"{MAX_CHARACTERS:,}. {_INSTEAD}"
                )


def write_workbook(path: Path, title: str, names: Sequence[str], rows: Rows) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    options = {"constant_memory": True, "use_zip64": True}
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            Workbook(path, options | {"tmpdir": folder}) as book,
        ):
            _fill(book, book.add_worksheet(title[:31]), names, rows)
    except FileCreateError as error:
        raise OSError(str(error)) from error


def _fill(book: Any, sheet: Any, names: Sequence[str], rows: Rows) -> None:
    # With the text format, a cell stays text when someone edits it.
    text, day, moment = (
        book.add_format({"num_format": code}) for code in ("@", "yyyy-mm-dd", "yyyy-mm-dd hh:mm:ss")
    )
    heading = book.add_format({"num_format": "@", "bold": True})
    sheet.freeze_panes(1, 0)
    for column, name in enumerate(names):
        sheet.set_column(column, column, max(20, len(name) + 2))
        sheet.write_string(0, column, name, heading)
    for number, row in enumerate(rows, 1):
        for column, cell in enumerate(map(_cell, row)):
            if isinstance(cell, str):
                sheet.write_string(number, column, cell, text)
            elif isinstance(cell, bool):
                sheet.write_boolean(number, column, cell)
            elif isinstance(cell, date):
                shown = moment if isinstance(cell, datetime) else day
                sheet.write_datetime(number, column, cell, shown)
            elif cell is not None:
                sheet.write_number(number, column, cell)


def _cell(value: Any) -> str | float | date | None:
    """What Excel cannot hold as it is becomes the text that CSV would have."""
    if value is None or (isinstance(value, int) and abs(value) < _MAX_WHOLE):
        return value
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return _Exact(value)
    if isinstance(value, date) and value.year > 1900 and not getattr(value, "tzinfo", None):
        return value
    return str(value)
