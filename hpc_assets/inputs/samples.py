"""Which of a table's samples stand for which of the cohort's patients."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from hpc_assets.errors import Problem
from hpc_assets.inputs.barcodes import parse_barcode, sample_type
from hpc_assets.inputs.ids import PatientIds
from hpc_assets.inputs.near import NearIds
from hpc_assets.inputs.spelling import listed, quoted

_FIRST_NON_TUMOUR_TYPE = 10
_SHOWN = 5


@dataclass(frozen=True)
class Samples:
    by_patient: dict[str, list[int]]
    """Positions of each patient's samples, sorted by patient."""
    strangers: list[str]
    """Samples of no patient in the cohort."""
    passed_over: list[str]
    """Normal tissue, and later tumours of a patient who has an earlier one."""
    absent: list[str]
    """Patients without a sample."""

    def problems(self, file: str) -> list[Problem]:
        messages = []
        if self.passed_over:
            messages.append(
                f"{len(self.passed_over):,} samples are left out, as their barcodes mark normal "
                f"tissue or a later tumour: {listed(self.passed_over, _SHOWN)}."
            )
        if self.strangers:
            messages.append(
                f"{len(self.strangers):,} ids are not the cohort's patients, and are left out: "
                f"{listed(self.strangers, _SHOWN)}.{near_hint(self.strangers, self.absent)}"
            )
        if self.absent:
            messages.append(
                f"{len(self.absent):,} of {len(self.absent) + len(self.by_patient):,} patients "
                f"have no sample here: {listed(self.absent, _SHOWN)}. Add any that are known."
            )
        return [Problem(file, message) for message in messages]


def match_samples(names: Sequence[str | None], patients: Collection[str]) -> Samples:
    """Of a patient's tumours, the lowest sample type is used: the primary, if there is one."""
    known = PatientIds(patients)
    by_type: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    strangers, passed_over = [], []
    for position, name in enumerate(names):
        if name is None:
            continue
        patient, kind = known.find(name), sample_type(name) or 1
        if patient is None:
            strangers.append(name)
        elif kind >= _FIRST_NON_TUMOUR_TYPE:
            passed_over.append(position)
        else:
            by_type[patient][kind].append(position)
    by_patient = {patient: by_type[patient].pop(min(by_type[patient])) for patient in by_type}
    passed_over += (p for rest in by_type.values() for found in rest.values() for p in found)
    return Samples(
        by_patient=dict(sorted(by_patient.items())),
        strangers=list(dict.fromkeys(strangers)),
        passed_over=[str(names[position]) for position in sorted(passed_over)],
        absent=sorted(known.exact - by_patient.keys()),
    )


def are_barcodes(names: Collection[str]) -> bool:
    return 2 * sum(parse_barcode(name) is not None for name in names) > len(names)


def near_hint(names: Iterable[str], patients: Iterable[str]) -> str:
    """Two barcodes that differ by one letter are two patients, so they get no hint."""
    near = NearIds(patients)
    for name in names:
        if not parse_barcode(name) and (hint := near.hint(name)):
            return f" {quoted(name)} is near a patient's id.{hint}"
    return ""
