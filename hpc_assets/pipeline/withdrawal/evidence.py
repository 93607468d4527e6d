"""Every patient and slide that the lake has ever listed, or that the files list today."""

from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from hpc_assets.lake.names import columns_of
from hpc_assets.lake.store import Lake
from hpc_assets.lake.withdrawals import person
from hpc_assets.pipeline.inputs.cohort_files import (
    patients_by_file,
    slide_id_of,
)
from hpc_assets.pipeline.inputs.roster import cohort_clinical
from hpc_assets.progress import progress
from hpc_assets.study.model import Study

Id = tuple[str, str]
"""A cohort, and a patient's or a slide's id in it."""

_TABLES = (
    *("slides", "patients", "outcomes", "covariates"),
    *("training_set", "training_arms", "training_subtype_slides"),
)


class Seen(NamedTuple):
    cohort: str
    patient_id: str | None
    slide_id: str | None = None
    sha256: str | None = None


@dataclass(frozen=True)
class Evidence:
    ever: set[Seen]
    """In any version of the lake's tables, and in today's files."""
    today: set[Id]
    """In today's files, each as `person` gives them."""
    clinical: set[Id]
    files: dict[Path, Seen]

    @property
    def patients(self) -> set[Id]:
        return {(seen.cohort, seen.patient_id) for seen in self.ever if seen.patient_id}


def gather_evidence(lake: Lake, study: Study) -> Evidence:
    tables = [file for name in _TABLES for file in (lake.root / "tables" / name).glob("*.parquet")]
    ever: set[Seen] = set()
    for file in progress(tables, len(tables), "Reading every version of the input tables"):
        ever.update(Seen(**row) for row in columns_of(file, Seen._fields).iter_rows(named=True))
    files = {}
    clinical: set[Id] = set()
    for name, cohort in study.cohorts.items():
        for path, patient in patients_by_file(cohort).items():
            files[path] = Seen(name, patient, slide_id_of(path))
        if table := cohort_clinical(study, cohort):
            clinical.update((name, patient) for patient in table.patients["patient_id"])
    current = {*files.values(), *(Seen(*id_) for id_ in clinical)}
    today = {(seen.cohort, person(seen.patient_id)) for seen in current if seen.patient_id}
    owners = {(seen.cohort, seen.slide_id): seen.patient_id for seen in files.values()}

    def is_reassigned(seen: Seen) -> bool:
        """The manifest has since moved the slide from one of its patients to another."""
        owner, former = owners.get((seen.cohort, seen.slide_id)), person(seen.patient_id or "")
        return owner is not None and person(owner) != former and (seen.cohort, former) in today

    return Evidence(current | set(filterfalse(is_reassigned, ever)), today, clinical, files)
