"""A table file of any format, as a header and rows of text."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import fastexcel
import polars as pl

from hpc_assets.errors import StudyError
from hpc_assets.inputs import limits
from hpc_assets.inputs.delimited import Row, read_delimited
from hpc_assets.inputs.header import SEARCHED_ROWS, Columns, choose_header
from hpc_assets.inputs.workbook import WORKBOOK_SIGNATURES, read_sheet
from hpc_assets.study.model import TableSource

_DAMAGED = (
    EOFError,
    gzip.BadGzipFile,
    zlib.error,
    zipfile.BadZipFile,
    fastexcel.FastExcelError,
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
)


def read_rows(source: TableSource, columns: Columns) -> tuple[list[str], Iterator[Row]]:
    """The format comes from the content, since exports often carry the wrong suffix."""
    try:
        content = _read_bytes(source.path)
        if content.startswith(WORKBOOK_SIGNATURES):
            return _below_header(source, columns, read_sheet(source, content))
        if source.sheet is not None:
            raise StudyError(f"{source.path} is not an Excel file. Remove `sheet` in study.yaml.")
        if content.startswith(b"PAR1"):
            frame = _read_parquet(source.path, content)
            return frame.columns, _numbered(frame, first=1)
    except _DAMAGED as error:
        raise StudyError(
            f"{source.path} cannot be read as a table ({str(error).partition(chr(10))[0]}). "
            "It may be cut short, zipped or protected by a password. Copy or save it again."
        ) from error
    except OSError as error:
        raise StudyError(
            f"Cannot read {source.path}: {error.strerror or error}. Check the path in study.yaml."
        ) from error
    return read_delimited(source, columns, content)


def _read_bytes(path: Path) -> bytes:
    limits.check_bytes(path, path.stat().st_size)
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        content = stream.read(limits.MAX_BYTES + 1)
    limits.check_bytes(path, len(content))
    return content


def _read_parquet(path: Path, content: bytes) -> pl.DataFrame:
    scan = pl.scan_parquet(io.BytesIO(content))
    limits.check_shape(path, scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
    return scan.collect()


def _below_header(
    source: TableSource, columns: Columns, sheet: pl.DataFrame
) -> tuple[list[str], Iterator[Row]]:
    number, header = choose_header(source, columns, _numbered(sheet.head(SEARCHED_ROWS), first=1))
    return header, _numbered(sheet.slice(number), first=number + 1)


def _numbered(frame: pl.DataFrame, first: int) -> Iterator[Row]:
    return enumerate((list(map(_as_text, row)) for row in frame.iter_rows()), first)


def _as_text(value: object) -> str:
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)
