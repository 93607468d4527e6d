"""Patients of other cohorts who are also in the discovery cohort."""

import polars as pl

from hpc_assets.errors import Problem


def shared_patients(slides: pl.DataFrame, discovery: pl.DataFrame) -> dict[str, str]:
    """Maps patients of `slides` to the patient of `discovery` with the same id or slide bytes."""
    by_content = dict(discovery.select("sha256", "patient_id").drop_nulls().rows())
    by_id = {id_.casefold(): id_ for id_ in discovery["patient_id"].drop_nulls()}
    return {
        patient_id: twin
        for patient_id, sha256 in slides.select("patient_id", "sha256")
        .drop_nulls("patient_id")
        .rows()
        if (twin := by_content.get(sha256) or by_id.get(patient_id.casefold()))
    }


def overlap_problems(cohort: str, shared: dict[str, str]) -> list[Problem]:
    return [
        Problem(
            f"{cohort}/{patient_id}",
            f"Has the id, or a slide's bytes, of discovery patient {twin}, and so is scored but "
            "not evaluated. If they are two people, give them distinct ids and slides.",
        )
        for patient_id, twin in shared.items()
    ]
