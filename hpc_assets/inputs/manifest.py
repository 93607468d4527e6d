"""A cohort's manifest: the patient of each slide, and optionally its site and pixel size."""

from dataclasses import replace

import polars as pl

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs.barcodes import parse_barcode
from hpc_assets.inputs.header import Columns
from hpc_assets.inputs.layout import Layout
from hpc_assets.inputs.numbers import read_numbers
from hpc_assets.inputs.slide_names import slide_id_in, without_folder
from hpc_assets.inputs.spelling import one_spelling, quoted
from hpc_assets.inputs.table import Table, read_table
from hpc_assets.study.tables import TableSource

# It names no patient, and lists every file of a download.
_GDC = Layout(("id", "filename", "md5"), {"slide_id": "filename", "patient_id": "filename"})
_STAMP = Layout(("patient", "filename"), {"slide_id": "filename", "patient_id": "patient"})
COLUMNS = Columns(
    required=("slide_id", "patient_id"),
    optional="site|mpp",
    layouts=(_STAMP, _GDC),
    is_own=lambda names: {"slide_id", "patient_id"} <= names,
)
SCHEMA = pl.Schema(
    {"slide_id": pl.String, "patient_id": pl.String, "site": pl.String, "mpp": pl.Float64}
)


def read_manifest(source: TableSource, *, problems: list[Problem] | None = None) -> pl.DataFrame:
    """One row for each slide id as written, sorted. Matching deals with folders and suffixes.

    What `where` removed is added to `problems`, if that is given.
    """
    table = read_table(source, COLUMNS)
    if table.layout is _GDC and "patient_id" in table.from_layout:
        table = _gdc_slides(table)
    if problems is not None:
        problems += table.problems
    ids = table.ids("slide_id")
    patients = _patients(table, ids)
    sites = table.by_id(ids, "site", one_spelling(table.column("site")))
    sizes = table.by_id(ids, "mpp", _pixel_sizes(table))
    rows = [(s, patients[s], sites.get(s), sizes.get(s)) for s in sorted(patients)]
    return pl.DataFrame(rows, SCHEMA, orient="row")


def _gdc_slides(table: Table) -> Table:
    """The rows of slide files, whose barcodes give their patients."""
    slides = table.rows([slide_id_in(name) != name for name in table.ids("slide_id")])
    if not slides.row_numbers:
        raise StudyError(f"{table.path} lists no slide file. Give the manifest of the slides.")
    others = len(table.row_numbers) - len(slides.row_numbers)
    note = Problem(str(table.path), f"Rows of files that are no slides are not read: {others:,}.")
    cells = {name: column for name, column in slides.cells.items() if name != "patient_id"}
    return replace(slides, cells=cells, problems=slides.problems + [note] * bool(others))


def _patients(table: Table, ids: list[str]) -> dict[str, str]:
    patients = table.by_id(ids, "patient_id", table.column("patient_id"))
    for index, slide in enumerate(ids):
        if slide in patients:
            continue
        barcode = parse_barcode(without_folder(slide))
        if barcode is None:
            message = f"slide {quoted(slide)} has no patient. Fill it in, or delete the row."
            raise table.error("patient_id", index, message)
        patients[slide] = barcode.patient_id
    return patients


def _pixel_sizes(table: Table) -> list[float | None]:
    sizes = read_numbers(table, "mpp", may_reach_thousands=False)
    for index, (text, size) in enumerate(zip(table.column("mpp"), sizes, strict=True)):
        if text is not None and (size is None or size <= 0):
            raise table.error(
                "mpp",
                index,
                f"{quoted(text)} is not a pixel size. Write micrometres per pixel as a bare "
                "number, such as 0.25, or leave the cell empty to use the slide's own.",
            )
    return sizes
