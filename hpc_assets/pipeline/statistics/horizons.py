"""Discrimination and calibration at fixed times of follow-up."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hpc_assets.inputs.outcomes import DAYS_PER
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.inputs.training_set import TRAINING_OUTCOMES, follow_up
from hpc_assets.pipeline.models.fitted import (
    BASELINE_TABLES,
    HPC_MODEL_TABLES,
    baselines,
    hpc_models,
)
from hpc_assets.pipeline.models.nested import NESTED_HAZARDS
from hpc_assets.pipeline.statistics.validation import (
    GROUP,
    GROUP_KEY,
    VALIDATION_SCORES,
    Scored,
    pooled_score,
    scored_groups,
)
from hpc_assets.survival import horizons
from hpc_assets.survival.efron import Floats

_CHECK = "horizons_are_reached"
_CHECKS = {_CHECK: "Every horizon has events before it, and patients followed past it."}
_YEARS = Column("horizon_years", "DOUBLE", "Time of follow-up.")

TIME_AUC = Table(
    "time_auc",
    "How well a score tells those with an event by the horizon from those without.",
    (*GROUP, _YEARS, Column("auc", "DOUBLE", "Cumulative/dynamic AUC."), c.LOW, c.HIGH),
    key=(*GROUP_KEY, "horizon_years"),
)
CALIBRATION = Table(
    "calibration",
    "Predicted against observed risk of an event by the horizon.",
    (
        *GROUP,
        _YEARS,
        Column("risk_bin", "INTEGER", "Group of patients by predicted risk, from 1."),
        c.N_PATIENTS,
        replace(c.N_EVENTS, description="Their events by the horizon."),
        Column(
            "predicted", "DOUBLE", "Their mean risk, by the training patients' baseline hazard."
        ),
        Column("observed", "DOUBLE", "1 - Kaplan-Meier; null if none is followed so long.", True),
        c.LOW,
        c.HIGH,
    ),
    key=(*GROUP_KEY, "horizon_years", "risk_bin"),
)


@Step(
    group="survival",
    writes=(TIME_AUC,),
    reads=(VALIDATION_SCORES,),
    settings=("survival.horizons_years", "survival.bootstrap_draws", "seed"),
    checks=_CHECKS,
)
def time_auc(work: Work) -> None:
    """Time-dependent AUC at each horizon, weighted for censoring."""
    study, rows = work.study, []
    for group, years in _cases(work):
        score = group.rows.select(pooled_score()).to_series()
        with work.attempt(_CHECK, f"{group.cohort} at {years:g} years"):
            found = horizons.time_auc(
                *group.outcomes,
                score,
                years * DAYS_PER["years"],
                study.seed,
                study.survival.bootstrap_draws,
            )
            rows.append(
                (group.cohort, group.model, group.kind, years, found[0], *group.interval(*found))
            )
    work.write(TIME_AUC, TIME_AUC.from_rows(rows))


@Step(
    group="survival",
    writes=(CALIBRATION,),
    reads=(
        VALIDATION_SCORES,
        NESTED_HAZARDS,
        *HPC_MODEL_TABLES,
        *BASELINE_TABLES,
        TRAINING_OUTCOMES,
    ),
    only_fold="all",
    settings=("discovery", "survival.endpoint", "survival.horizons_years"),
    checks=_CHECKS,
)
def calibration(work: Work) -> None:
    """Predicted against observed risk at each horizon, in groups of predicted risk."""
    parts = []
    # A baseline hazard lists the training patients' event times, so a bundle has none.
    for group, years in () if work.study.bundle else _cases(work):
        days = years * DAYS_PER["years"]
        with work.attempt(_CHECK, f"{group.cohort} at {years:g} years"):
            bins = horizons.calibration(*group.outcomes, _predicted(work, group, days), days)
            parts.append(group.label(bins).with_columns(horizon_years=years))
    work.write_parts(CALIBRATION, parts)


def _cases(work: Work) -> Iterator[tuple[Scored, float]]:
    for group in scored_groups(work):
        if group.model != "site":
            yield from ((group, years) for years in work.study.survival.horizons_years)


def _predicted(work: Work, group: Scored, days: float) -> Floats:
    log_hazard = group.rows["log_hazard"].to_numpy()
    if group.strata is None:
        (model,) = (m for m in (*hpc_models(work), *baselines(work)) if m.name == group.model)
        training = model.patients.join(
            follow_up(work, TRAINING_OUTCOMES), on="patient_id", maintain_order="left"
        )
        hazards = horizons.breslow(*training["time_days", "event", "log_hazard"])
        return horizons.predicted_risk(hazards, log_hazard, days)
    nested = work.read(NESTED_HAZARDS).filter(cohort=group.cohort, model=group.model)
    risk = np.empty(len(log_hazard))
    for (fold,), hazards in nested.partition_by("held_out_fold", as_dict=True).items():
        rows = (group.strata == fold).to_numpy()
        risk[rows] = horizons.predicted_risk(hazards, log_hazard[rows], days)
    return risk
