"""Which classes can be learnt, and which patients of another cohort a fit may see."""

import hashlib
import math
from collections.abc import Iterable

import polars as pl

from hpc_assets.errors import Problem

MOST_CLASSES = 20


def learnable_classes(patients: pl.DataFrame, least: int) -> tuple[dict[str, int], list[Problem]]:
    """Patients by class, from rows of `patient_id`, `subtype` and optionally `fold`.

    There are two classes or more, or else none.
    """
    folds = pl.col("fold").n_unique() if "fold" in patients.columns else pl.lit(2)
    found = patients.drop_nulls("subtype").group_by("subtype")
    counts = found.agg(pl.col("patient_id").n_unique(), folds=folds).sort("subtype")
    classes, problems = {}, []
    for name, count, in_folds in counts.rows():
        if count < least:
            cause = (
                f"it has {count} of the {least} patients with usable tiles that "
                "subtyping.min_patients asks for. Check its spelling, add patients or lower that"
            )
        elif in_folds < 2:
            cause = "all its patients are in one fold, whose model could not learn it. Add patients"
        else:
            classes[name] = count
            continue
        message = f"No slide can get this class, since {cause}; its patients get another."
        problems.append(Problem(name, message))
    if 2 <= len(classes) <= MOST_CLASSES:
        return classes, problems
    message = (
        f"There is no subtype model. It needs 2 to {MOST_CLASSES} classes with enough patients who "
        f"have a label and a region, and finds {len(classes)}. Check the labels and the outlines."
    )
    return {}, [Problem("subtypes", message), *problems[:MOST_CLASSES]]


def draw_patients(patient_ids: Iterable[str], share: float, seed: int) -> set[str]:
    """By id alone, so that no label decides it. A smaller share is part of a larger one."""

    def lot(patient_id: str) -> bytes:
        return hashlib.sha256(f"{seed} {patient_id}".encode()).digest()

    ranked = sorted(set(patient_ids), key=lot)
    return set(ranked[: math.ceil(round(share * len(ranked), 9))])
