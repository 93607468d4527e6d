"""Who is meant: their ids in each cohort, and every slide that was ever theirs."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from hpc_assets.errors import StudyError
from hpc_assets.inputs.barcodes import parse_barcode
from hpc_assets.inputs.near import NearIds
from hpc_assets.inputs.spelling import listed, quoted
from hpc_assets.lake.names import columns_of
from hpc_assets.lake.store import Lake
from hpc_assets.lake.withdrawals import Register, person
from hpc_assets.pipeline.inputs.roster import cohort_clinical
from hpc_assets.pipeline.withdrawal.intake import patients_by_file, slide_id_of
from hpc_assets.progress import progress
from hpc_assets.slides.files import content_hash, find_slides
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


@dataclass(frozen=True)
class Subject:
    patients: set[Id]
    namesakes: set[Id]
    slides: set[Id]
    contents: set[str]
    files: list[Path]

    def added_to(self, register: Register, trained: Iterable[str] = ()) -> Register:
        found = (self.patients, self.namesakes, self.slides, self.contents)
        return register.adding(datetime.now(UTC), *found, trained)


def gather_evidence(lake: Lake, study: Study) -> Evidence:
    tables = [file for name in _TABLES for file in (lake.root / "tables" / name).glob("*.parquet")]
    ever: set[Seen] = set()
    for file in progress(tables, len(tables), "Reading every version of the input tables"):
        ever.update(Seen(**row) for row in columns_of(file, Seen._fields).iter_rows(named=True))
    files, clinical = {}, set()
    for name, cohort in study.cohorts.items():
        for path, patient in patients_by_file(cohort, find_slides(cohort.slides)).items():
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


def find_subject(evidence: Evidence, patient: str, cohorts: Collection[str]) -> Subject | None:
    """Whoever has their slides' bytes in another cohort, or had them under a former id, is them."""
    named = _named(evidence, patient, cohorts)
    if not named:
        return None
    patients, contents = _with_aliases(evidence, named)
    if not cohorts and not parse_barcode(patient):
        _refuse_namesakes(evidence, patient, named)
    own = {seen for seen in evidence.ever if seen[:2] in patients or seen.sha256 in contents}
    slides = {(seen.cohort, seen.slide_id) for seen in own if seen.slide_id}
    copies = {(seen.cohort, seen.slide_id) for seen in own if seen.sha256 in contents}
    hashes = {
        path: _hash(path)
        for path, seen in evidence.files.items()
        if seen[:2] in patients or (seen.cohort, seen.slide_id) in copies
    }
    files = [p for p, sha in hashes.items() if evidence.files[p][:2] in patients or sha in contents]
    ids = {person(id_) for _, id_ in patients}
    namesakes = {other for other in evidence.patients - patients if person(other[1]) in ids}
    contents |= {sha256 for path in files if (sha256 := hashes[path])}
    return Subject(patients, namesakes, slides, contents, files)


def why_unknown(evidence: Evidence, patient: str, cohorts: Collection[str]) -> str:
    ids = (id_ for cohort, id_ in evidence.patients if not cohorts or cohort in cohorts)
    place = f"the cohort {listed(cohorts)}" if cohorts else "the study"
    hint = NearIds(ids).hint(patient) or " Find the id with `hpc sql 'FROM patients'`."
    return f"There is no patient {quoted(patient)} in {place}, so nothing was removed.{hint}"


def _named(evidence: Evidence, patient: str, cohorts: Collection[str]) -> set[Id]:
    wanted = person(patient)
    named = {id_ for id_ in evidence.patients if person(id_[1]) == wanted}
    named = {id_ for id_ in named if not cohorts or id_[0] in cohorts}
    for cohort in {cohort for cohort, _ in named}:
        # A clinical table with two such spellings has two patients.
        alike = {id_ for id_ in named & evidence.clinical if id_[0] == cohort}
        if len(alike) > 1 and not parse_barcode(patient):
            if (cohort, patient) not in alike:
                spellings = listed(sorted(id_ for _, id_ in alike))
                raise StudyError(f"The cohort '{cohort}' has {spellings}. Spell the one meant.")
            named -= alike - {(cohort, patient)}
    return named


def _with_aliases(evidence: Evidence, patients: set[Id]) -> tuple[set[Id], set[str]]:
    today = evidence.today
    slides = [seen for seen in evidence.ever if seen.sha256]
    while True:
        contents = {str(seen.sha256) for seen in slides if seen[:2] in patients}
        present = {cohort for cohort, id_ in patients if (cohort, person(id_)) in today}
        aliases = {
            (seen.cohort, seen.patient_id)
            for seen in slides
            if seen.sha256 in contents
            and seen.patient_id
            # Within a cohort, two patients with one slide are a mistake, and still two people.
            and (seen.cohort not in present or (seen.cohort, person(seen.patient_id)) not in today)
        }
        ids = {(cohort, person(id_)) for cohort, id_ in aliases - patients}
        if not ids:
            return patients, contents
        patients = patients | {(c, i) for c, i in evidence.patients if (c, person(i)) in ids}


def _refuse_namesakes(evidence: Evidence, patient: str, named: set[Id]) -> None:
    """A cohort that the study no longer has may only have been renamed."""
    cohorts = sorted({cohort for cohort, _ in named} & {cohort for cohort, _ in evidence.today})
    linked, _ = _with_aliases(evidence, {id_ for id_ in named if id_[0] in cohorts[:1]})
    if set(cohorts) - {cohort for cohort, _ in linked}:
        raise StudyError(
            f"The cohorts {listed(cohorts)} each have a patient {quoted(patient)}, who may be "
            "different people. Name each cohort that is meant with --cohort."
        )


def _hash(path: Path) -> str | None:
    return content_hash(path) if path.exists() else None
