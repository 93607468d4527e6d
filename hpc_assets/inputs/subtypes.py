"""Each patient's molecular subtype, from a plain table or the published CMS labels."""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs.barcodes import parse_barcode
from hpc_assets.inputs.header import Columns
from hpc_assets.inputs.layout import Layout
from hpc_assets.inputs.samples import are_barcodes, match_samples, near_hint
from hpc_assets.inputs.spelling import folded, listed, one_spelling
from hpc_assets.inputs.table import read_table
from hpc_assets.study.model import TableSource

# Guinney et al. 2015. The other two columns are the methods that this one combines.
_FINAL = "cms_final_network_plus_rfclassifier_in_nonconsensus_samples"
COLUMNS = Columns(
    required=("patient_id", "subtype"),
    optional="",
    layouts=(Layout(("sample", _FINAL), {"patient_id": "sample", "subtype": _FINAL}),),
)
SCHEMA = pl.Schema({"patient_id": pl.String, "subtype": pl.String})
_UNCLASSIFIED = {"nolbl", "unk", "unclassified"}


@dataclass(frozen=True)
class Subtypes:
    labels: pl.DataFrame
    """patient_id, subtype; sorted by patient. The subtype is null where it is unclassified."""
    problems: list[Problem]


def read_subtypes(source: TableSource, patients: Collection[str] | None = None) -> Subtypes:
    """The labels of `patients`, in their spelling, or else of everyone in the table."""
    table = read_table(source, COLUMNS)
    names = table.ids("patient_id")
    if patients is None:
        patients = {b.patient_id if (b := parse_barcode(name)) else name for name in names}
    samples = match_samples(names, patients)
    has_barcodes = any(map(parse_barcode, names)) and are_barcodes(patients)
    if not samples.by_patient and not has_barcodes:
        raise StudyError(
            f"{source.path} names none of the cohort's patients. It has {listed(names, 3)}, and "
            f"the cohort {listed(sorted(patients), 3)}.{near_hint(names, patients)} Correct the "
            "ids, or choose their column with `columns: {patient_id: ITS NAME}`."
        )
    owners = {row: patient for patient, rows in samples.by_patient.items() for row in rows}
    used = table.rows([row in owners for row in range(len(names))])
    classes = one_spelling(
        None if text is None or folded(text) in _UNCLASSIFIED else text
        for text in used.column("subtype")
    )
    labels = used.by_id([owners[row] for row in sorted(owners)], "subtype", classes)
    rows = [(patient, labels.get(patient)) for patient in samples.by_patient]
    problems = [*table.problems, *samples.problems(source.path.name)]
    return Subtypes(pl.DataFrame(rows, SCHEMA, orient="row"), problems)
