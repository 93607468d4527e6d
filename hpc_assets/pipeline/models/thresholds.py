"""What divides each model's risk groups, so that scoring needs no training patient's row."""

import numpy as np
import polars as pl

from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.models.cox import COX_PATIENTS
from hpc_assets.pipeline.models.further_models import ARM_PATIENTS, BASELINE_PATIENTS

RISK_THRESHOLDS = Table(
    "risk_thresholds",
    "The score above which each model calls a patient's risk high.",
    (
        c.FOLD,
        Column("cohort", "VARCHAR", "The cohort that the model was fitted on."),
        c.MODEL,
        Column("high_risk_above", "DOUBLE", "The median log hazard of its training patients."),
    ),
    key=("fold", "cohort", "model"),
)


@Step(
    group="fit",
    writes=(RISK_THRESHOLDS,),
    reads=(COX_PATIENTS, BASELINE_PATIENTS, ARM_PATIENTS),
    partitioned_by=("fold",),
    settings=("discovery",),
)
def risk_thresholds(work: Work) -> None:
    """The median score of each model's training patients."""
    parts = [work.read(COX_PATIENTS).with_columns(cohort=pl.lit(work.cohort), model=pl.lit("hpc"))]
    if work.fold == "all":
        parts += [work.read(BASELINE_PATIENTS), work.read(ARM_PATIENTS)]
    rows = [
        (work.fold, cohort, model, float(np.median(patients["log_hazard"])))
        for (cohort, model), patients in pl.concat(parts, how="diagonal").group_by(
            "cohort", "model"
        )
    ]
    work.write(RISK_THRESHOLDS, RISK_THRESHOLDS.from_rows(rows))
