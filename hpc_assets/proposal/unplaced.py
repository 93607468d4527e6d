"""Why a table was given to no cohort, and the `columns` that might make it readable."""

from dataclasses import dataclass
from pathlib import Path

from hpc_assets.inputs.spelling import listed
from hpc_assets.proposal.cohorts import Candidate
from hpc_assets.proposal.placing import patients_in, slides_in
from hpc_assets.proposal.tables import Sighting

_TO_FILL = "ITS TITLE"
_OUTCOME = {"os_days": _TO_FILL, "os_event": _TO_FILL}


@dataclass(frozen=True)
class Skeleton:
    path: Path
    cohort: str | None
    key: str
    columns: dict[str, str]


def why_unplaced(table: Sighting, cohorts: list[Candidate]) -> tuple[str, Skeleton | None]:
    kinds = {"a clinical table": table.clinical, "subtype labels": table.labels}
    for kind, content in (kinds | {"a manifest": table.manifest}).items():
        if content is not None:
            example = listed(sorted(cohorts[0].patients or cohorts[0].slide_ids)[:2])
            return f"It reads as {kind}, but lacks the cohorts' ids, such as {example}.", None
    fault = table.fault and table.fault.replace(str(table.path), table.path.name)
    if not table.header:
        return fault or "It is no table.", None
    titles = f"Its columns are {listed(table.header, 8)}."
    for cohort in cohorts:
        if skeleton := _skeleton(table, cohort):
            reason = f"It has ids of '{cohort.name}', but is of no known kind. {titles}"
            return fault or reason, skeleton
    if table.has_outcome_titles:
        reason = f"It has none of the cohorts' ids, or the slides need a manifest. {titles}"
        return reason, Skeleton(table.path, None, "clinical", {"patient_id": _TO_FILL} | _OUTCOME)
    return "It has none of the cohorts' ids.", None


def _skeleton(table: Sighting, cohort: Candidate) -> Skeleton | None:
    columns = dict(zip(table.header, table.columns, strict=False))
    of_slides, of_patients = (
        _best({title: len(match(names, cohort)[0]) for title, names in columns.items()})
        for match in (slides_in, patients_in)
    )
    if of_patients and table.has_outcome_titles:
        return Skeleton(table.path, cohort.name, "clinical", {"patient_id": of_patients} | _OUTCOME)
    if of_slides and "manifest" not in cohort.files:
        mapping = {"slide_id": of_slides, "patient_id": _TO_FILL}
        return Skeleton(table.path, cohort.name, "manifest", mapping)
    if of_patients:
        return Skeleton(table.path, cohort.name, "traits", {"patient_id": of_patients})
    return None


def _best(counts: dict[str, int]) -> str | None:
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None
