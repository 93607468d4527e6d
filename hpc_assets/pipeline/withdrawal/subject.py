"""Who is meant: their ids in each cohort, and every slide that was ever theirs."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from hpc_assets.errors import StudyError
from hpc_assets.inputs.barcodes import parse_barcode
from hpc_assets.inputs.near import NearIds
from hpc_assets.inputs.spelling import listed, quoted
from hpc_assets.lake.withdrawals import Register, person
from hpc_assets.pipeline.inputs.cohort_files import slide_id_of
from hpc_assets.pipeline.withdrawal.evidence import Evidence, Id
from hpc_assets.slides.files import content_hash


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
    contents |= {sha256 for path in files if (sha256 := hashes[path])}
    return Subject(patients, _namesakes(evidence, patients), slides, contents, files)


def find_withdrawn(evidence: Evidence, register: Register) -> Subject:
    """Once the lake has forgotten them, by the record. Only files that it lacks are hashed."""
    patients = {id_ for id_ in evidence.patients if register.has_patient(*id_)}
    known = {(seen.cohort, seen.slide_id) for seen in evidence.ever if seen.sha256}
    files = {
        path: (seen.cohort, slide_id_of(path))
        for path, seen in evidence.files.items()
        if seen[:2] in patients
        or ((seen.cohort, seen.slide_id) not in known and register.has_content(_hash(path)))
    }
    return Subject(patients, _namesakes(evidence, patients), set(files.values()), set(), [*files])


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


def _namesakes(evidence: Evidence, patients: set[Id]) -> set[Id]:
    ids = {person(id_) for _, id_ in patients}
    return {other for other in evidence.patients - patients if person(other[1]) in ids}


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
