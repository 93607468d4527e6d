"""Which rows of a table with a `patient_id` column are the cohort's tumours."""

from collections.abc import Collection

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs.barcodes import parse_barcode
from hpc_assets.inputs.samples import are_barcodes, match_samples, near_hint
from hpc_assets.inputs.spelling import listed
from hpc_assets.inputs.table import Table


def patient_rows(table: Table, patients: Collection[str]) -> tuple[dict[int, str], list[Problem]]:
    """The patient of each such row, in the table's order, and all that was left out."""
    names = table.ids("patient_id")
    samples = match_samples(names, patients)
    has_barcodes = any(map(parse_barcode, names)) and are_barcodes(patients)
    if not samples.by_patient and not has_barcodes:
        raise StudyError(
            f"{table.path} names none of the cohort's patients. It has {listed(names, 3)}, and "
            f"the cohort {listed(sorted(patients), 3)}.{near_hint(names, patients)} Correct the "
            "ids, or choose their column with `columns: {patient_id: ITS NAME}`."
        )
    owners = {row: patient for patient, rows in samples.by_patient.items() for row in rows}
    return dict(sorted(owners.items())), [*table.problems, *samples.problems(table.path.name)]
