"""SHAP values: what each HPC adds to each patient's log hazard."""

from dataclasses import replace

import numpy as np
import polars as pl

from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.compositions import (
    HPC_COMPOSITIONS,
    TRAINING_COMPOSITIONS,
    clr_matrix,
    clr_of,
)
from hpc_assets.pipeline.models.arm_inputs import ARM_COMPOSITIONS
from hpc_assets.pipeline.models.fitted import HPC_MODEL_TABLES, Fitted, hpc_models
from hpc_assets.pipeline.models.model_data import pinned_compositions
from hpc_assets.survival import explain
from hpc_assets.survival.efron import Floats

SHAP_VALUES = Table(
    "shap_values",
    "Each HPC's part in each patient's log hazard, under `hpc` and the arm models.",
    (
        c.COHORT,
        c.MODEL,
        c.PATIENT_ID,
        *c.FINAL_HPC,
        Column("clr", "DOUBLE", "The patient's centred log-ratio."),
        Column("shap", "DOUBLE", "SHAP value. A patient's sum to their log hazard."),
        Column("is_background", "BOOLEAN", "The patient is one of the model's training patients."),
    ),
    key=("cohort", "model", "fold", "resolution", "patient_id", "hpc"),
)
HPC_IMPORTANCE = Table(
    "hpc_importance",
    "HPCs ranked by their mean absolute SHAP value over each model's training patients or, under "
    "a bundle, over all of the study's patients.",
    (
        replace(c.COHORT, description="The cohort that the model was fitted on."),
        c.MODEL,
        *c.FINAL_HPC,
        Column("rank", "INTEGER", "1 for the most important."),
        Column("mean_abs_shap", "DOUBLE", "Mean absolute SHAP value."),
        Column("direction", "VARCHAR", "More of it is `adverse` or `favourable`.", True),
    ),
    key=("cohort", "model", "fold", "resolution", "hpc"),
)


@Step(
    group="survival",
    writes=(SHAP_VALUES, HPC_IMPORTANCE),
    reads=(HPC_COMPOSITIONS, TRAINING_COMPOSITIONS, ARM_COMPOSITIONS, *HPC_MODEL_TABLES),
    only_fold="all",
    settings=("discovery",),
    version=2,
)
def shap_values(work: Work) -> None:
    """SHAP values on the log hazard, against the mean of each model's training patients."""
    cohorts = work.read(HPC_COMPOSITIONS).partition_by("cohort", as_dict=True)
    values, ranks = [], []
    for model in hpc_models(work):
        if ranked_on := _ranked_on(work, model):
            ranks.append(_importance(model, np.concatenate(ranked_on)))
        for (cohort,), compositions in cohorts.items():
            if model.applies_to(cohort):
                values.append(_explain(model, compositions))
    work.write_parts(SHAP_VALUES, values)
    work.write_parts(HPC_IMPORTANCE, ranks)


def _ranked_on(work: Work, model: Fitted) -> list[Floats]:
    """Patients' CLR values. A bundle has none of its training patients'."""
    if work.study.bundle:
        cohorts = work.read(HPC_COMPOSITIONS).partition_by("cohort")
        return [clr_matrix(each, model.resolution)[1] for each in cohorts]
    return [clr_of(model.patients, pinned_compositions(work, model.cohort), model.resolution)]


def _shap(model: Fitted, clr: Floats) -> Floats:
    """A linear model's values depend on the background's mean alone, which the model holds."""
    return explain.shap_values(model.cox, model.cox.mean[None], clr)


def _explain(model: Fitted, compositions: pl.DataFrame) -> pl.DataFrame:
    _, clr = clr_matrix(compositions, model.resolution)
    rows = compositions.filter(resolution=model.resolution).sort("patient_id", "hpc")
    is_pinned = pl.col("patient_id").is_in(model.patients["patient_id"].to_list())
    return rows.drop("n_tiles", "fraction", "vote_fraction").with_columns(
        model=pl.lit(model.name),
        shap=_shap(model, clr).ravel(),
        is_background=is_pinned & (pl.col("cohort") == model.cohort),
    )


def _importance(model: Fitted, clr: Floats) -> pl.DataFrame:
    size = np.abs(_shap(model, clr)).mean(axis=0)
    return model.terms.with_columns(mean_abs_shap=size).select(
        "resolution",
        "hpc",
        "mean_abs_shap",
        cohort=pl.lit(model.cohort),
        model=pl.lit(model.name),
        rank=pl.col("mean_abs_shap").rank("ordinal", descending=True),
        direction=pl.col("beta")
        .sign()
        .replace_strict({1: "adverse", -1: "favourable"}, default=None),
    )
