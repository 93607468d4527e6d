"""Rows of a CSV or TSV file, refusing any whose cells may have moved."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from hpc_assets.errors import StudyError
from hpc_assets.inputs import limits
from hpc_assets.inputs.header import SEARCHED_ROWS, Columns, choose_header
from hpc_assets.inputs.notes import is_note
from hpc_assets.study.tables import TableSource

SEPARATORS = "\t,;|"
Row = tuple[int, list[str]]
"""A row's number as an editor shows it, and its cells."""


def read_delimited(
    source: TableSource, columns: Columns, content: bytes
) -> tuple[list[str], Iterator[Row]]:
    """The header and the rows below it. The separator is the one that reveals the header."""
    text = decode(source.path, content)
    line_count = max(text.count("\n"), text.count("\r"))
    limits.check_shape(source.path, line_count, 1)
    lines = io.StringIO(text, newline="").readlines()
    limits.check_line_length(source.path, max(map(len, lines), default=0))
    (start, separator), header = choose_header(source, columns, _possible_headers(lines))
    limits.check_shape(source.path, line_count, len(header))
    below_header = islice(parse(source.path, lines[start:], start, separator), 1, None)
    return header, aligned(source.path, header, below_header, separator)


def decode(path: Path, content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise StudyError(
            f"{path}, row {row}: the text is not UTF-8. Save the file as UTF-8 "
            "(in Excel, 'CSV UTF-8') or as .xlsx."
        ) from error


def _possible_headers(lines: list[str]) -> Iterator[tuple[tuple[int, str], list[str]]]:
    for start, line in enumerate(lines[:SEARCHED_ROWS]):
        for separator in SEPARATORS:
            # Parsing afresh from each line keeps a quote in a title from hiding the header.
            below = lines[start : start + SEARCHED_ROWS]
            try:
                cells = next(csv.reader(below, delimiter=separator, skipinitialspace=True))
            except csv.Error:
                continue
            # Split by the wrong separator, a one-cell line would pass for a one-column table.
            if len(cells) > 1 or not any(other in line for other in SEPARATORS):
                yield (start, separator), cells


def parse(path: Path, lines: Iterable[str], start: int, separator: str) -> Iterator[Row]:
    """`start` lines of the file come before `lines`."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for cells in reader:
            last_line = start + reader.line_num
            if last_line > number and _swallows_rows(cells, separator):
                raise csv.Error("quotes enclose what look like whole rows")
            yield number, cells
            number = last_line + 1
    except csv.Error as error:
        raise StudyError(
            f"{path}, row {number}: a quote is unclosed or misplaced ({error}). "
            'Remove the stray ", or enclose the whole cell in quotes and double those inside it.'
        ) from error


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Two stray quotes in one column make valid CSV, with the rows between them in one cell."""
    for position, cell in enumerate(cells):
        counts = [line.count(separator) for line in io.StringIO(cell, newline="")]
        if len(counts) > 1 and (counts[0], counts[-1]) == (len(cells) - position - 1, position):
            return True
    return False


def aligned(path: Path, header: list[str], rows: Iterator[Row], separator: str) -> Iterator[Row]:
    """Rows may differ from the header only by empty cells at the end, and then all alike."""
    named = max(position for position, title in enumerate(header, 1) if title.strip())
    first: Row | None = None
    for number, cells in rows:
        is_comment = len(cells) == 1 < named and cells[0].startswith("#")
        if is_comment or not "".join(cells).strip():
            continue
        if len(cells) == 1 < named and is_note(cells[0]) and not _is_a_row(cells[0], named):
            yield number, cells + [""] * (len(header) - 1)
            continue
        first = first or (number, cells)
        fits = len(cells) == len(header) or (
            len(cells) >= named and not "".join(cells[named:]).strip()
        )
        if not fits or len(cells) != len(first[1]):
            row, odd = first if len(cells) == len(header) else (number, cells)
            raise StudyError(
                f"{path}, row {row}: the header has {len(header)} cells and this row {len(odd)}, "
                "so values may be in the wrong columns. Give every row a cell for each column, "
                f"quote cells that contain {separator!r}, and delete notes below the table."
            )
        yield number, cells


def _is_a_row(line: str, width: int) -> bool:
    """A file may have been joined to one with another separator."""
    return any(line.count(separator) >= width - 1 for separator in SEPARATORS)
