"""The cells of an Excel sheet, as text."""

import io
import re
import zipfile
from pathlib import Path

import fastexcel
import polars as pl

from hpc_assets.errors import StudyError
from hpc_assets.inputs import limits
from hpc_assets.inputs.sheet_looks import as_shown, column_number
from hpc_assets.inputs.spelling import folded, listed
from hpc_assets.study.tables import TableSource

ZIP_SIGNATURE = b"PK\x03\x04"
WORKBOOK_SIGNATURES = (ZIP_SIGNATURE, b"\xd0\xcf\x11\xe0")
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,7})"[^<>/]*>')


def read_sheet(source: TableSource, content: bytes, shows_percent: bool = False) -> pl.DataFrame:
    """Every row from the sheet's first, so that row numbers are Excel's. Errors are null."""
    is_zip = content.startswith(ZIP_SIGNATURE)
    if is_zip:
        _check_parts(source.path, content)
    workbook = fastexcel.read_excel(content)
    name = _sheet_name(source, workbook.sheet_names)
    sheet = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    limits.check_shape(source.path, sheet.height, sheet.width)
    cells = sheet.to_polars()
    if not is_zip or not sheet.width:
        return cells
    # The reader leaves out the empty columns before the first value.
    skipped = sheet.selected_columns[0].absolute_index
    whole = cells.select(*(pl.lit(None, pl.String).alias(str(p)) for p in range(skipped)), pl.all())
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return as_shown(whole, archive, name, shows_percent).select(cells.columns)


def sheet_names(content: bytes) -> list[str]:
    return fastexcel.read_excel(content).sheet_names


def _sheet_name(source: TableSource, names: list[str]) -> str:
    for name in names:
        if source.sheet is None or folded(name) == folded(source.sheet):
            return name
    raise StudyError(
        f"{source.path} has no sheet '{source.sheet}'. Set `sheet` to one of {listed(names)}."
    )


def _check_parts(path: Path, content: bytes) -> None:
    """The reader fills the whole rectangle in use, so one far cell could exhaust memory."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        limits.check_bytes(path, sum(part.file_size for part in archive.infolist()))
        for name in archive.namelist():
            xml = archive.read(name) if name.endswith((".xml", ".rels")) else b""
            if b"<!ENTITY" in xml:
                raise StudyError(
                    f"{path} declares XML entities, which are not expanded. Excel writes none, "
                    "so open the file there and save it again."
                )
            if name.startswith("xl/worksheets/"):
                limits.check_shape(path, *_extent(xml))


def _extent(sheet_xml: bytes) -> tuple[int, int]:
    last_row_by_column = {cell[1]: cell[2] for cell in _FILLED_CELL.finditer(sheet_xml)}
    rows = max(map(int, last_row_by_column.values()), default=0)
    return rows, max(map(column_number, last_row_by_column), default=0)
