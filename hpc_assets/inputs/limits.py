"""How large a table may be. All 11,160 TCGA patients take 20 MB unpacked and 400,000 cells."""

from pathlib import Path

from hpc_assets.errors import StudyError

MAX_BYTES = 200_000_000
MAX_ROWS = 500_000
MAX_CELLS = 20_000_000
MAX_LINE_CHARACTERS = 100_000


def check_bytes(path: Path, count: int) -> None:
    if count > MAX_BYTES:
        raise StudyError(
            f"{path} holds over {MAX_BYTES:,} bytes, the limit for a table once unpacked. "
            "Check that it is the right file, or keep only the rows and columns of this study."
        )


def check_line_length(path: Path, length: int) -> None:
    if length > MAX_LINE_CHARACTERS:
        raise StudyError(
            f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters, the limit for a "
            "table. Check that it is the right file, or keep only the columns of this study."
        )


def check_shape(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or rows * columns > MAX_CELLS:
        raise StudyError(
            f"{path} spans {rows:,} rows and {columns:,} columns; the limits are {MAX_ROWS:,} "
            f"rows and {MAX_CELLS:,} cells. Delete stray cells far from the table, or keep only "
            "the rows and columns of this study."
        )
