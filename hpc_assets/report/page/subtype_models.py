"""What the subtype models learnt from, and which slides they called."""

from typing import Any

import polars as pl

from hpc_assets.report.page.frames import cohort_names
from hpc_assets.report.results import Results

_MOST_CAUSES = 3
_CAUSES = ("labels_can_be_learnt", "tumour_hpcs_are_current", "classes_have_enough_patients")


def subtype_models(results: Results) -> dict[str, Any]:
    classes, calls = results.read("subtype_classes"), results.read("subtype_calls")
    separation = results.read("cohort_separation").drop_nulls("auc")
    auc = pl.col("auc")
    subtyped = filter(results.study.subtype_plans.__contains__, cohort_names(results.study))
    return {
        "absent": [] if calls.height else _why_absent(results),
        "classes": classes.sort("position").to_dicts(),
        "cohorts": [_cohort(results, name) for name in subtyped if calls.height],
        "variants": results.read("subtype_variants").to_dicts(),
        "is_adapted": bool(results.read("subtype_training")["cohort_loss"].count()),
        "separation": separation.group_by("cohort", "variant", maintain_order=True)
        .agg(auc.mean(), low=auc.min(), high=auc.max())
        .to_dicts(),
    }


def _why_absent(results: Results) -> list[str]:
    study = results.study
    key = f"cohorts.{study.discovery}"
    if study.rests_on_features:
        return ["Subtypes were not called, because that takes slides, and not feature files."]
    if study.bundle and not study.subtype_plans:
        return ["Subtypes were not called, because the bundle has no subtype model."]
    if not study.subtype_plans:
        return [f"Subtypes were not called, because study.yaml has no `{key}.subtypes`."]
    if not (study.bundle or study.subtype_plans[study.discovery].has_region):
        return [
            f"Subtypes were not called, because study.yaml has no `{key}.annotations`. Give "
            "tumour outlines, or set `subtyping.region` to `tissue` or to a list of HPCs."
        ]
    found = (p for notes in results.notes for name in _CAUSES for p in notes.problems.get(name, ()))
    causes = [f"{problem.subject}: {problem.message}" for problem in found][:_MOST_CAUSES]
    return causes or ["No slide was called. The checks say why."]


def _cohort(results: Results, name: str) -> dict[str, Any]:
    calls = results.read("subtype_calls").filter(cohort=name)
    patients = results.read("patient_subtypes").filter(cohort=name)
    plan = results.study.subtype_plans[name]
    return {
        "name": name,
        "plan": plan,
        "usable": results.read("slides").filter(cohort=name, status="pending").height,
        "slides": calls.height,
        "tiles": calls["n_tiles"].sum(),
        "patients": patients.height,
        "has_forest": "forest" in calls["called_by"],
        "calls": dict(patients["call"].value_counts().rows()),
    }
