"""The Cox models applied to every patient, and their C-index on the other cohorts."""

import numpy as np
import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.compositions import HPC_COMPOSITIONS, clr_matrix
from hpc_assets.pipeline.cox import CHOSEN_MODEL, COX_MODEL, COX_PATIENTS
from hpc_assets.pipeline.intake import OUTCOMES, PATIENTS, SLIDES
from hpc_assets.pipeline.overlap import overlap_problems, shared_patients
from hpc_assets.pipeline.training_set import TRAINING_SET, follow_up

RISK_SCORES = Table(
    "risk_scores",
    "Every patient with a composition, scored by each fold's model, with or without an outcome.",
    (
        c.COHORT,
        c.FOLD,
        c.MODEL,
        c.PATIENT_ID,
        c.LOG_HAZARD,
        Column("risk_group", "VARCHAR", "`high` strictly above the training median, else `low`."),
        Column("is_training", "BOOLEAN", "The model was fitted on this patient's outcome."),
    ),
    key=("cohort", "fold", "model", "patient_id"),
)
EVALUATION = Table(
    "evaluation",
    "How well the model ranks each cohort's outcomes.",
    (
        c.COHORT,
        c.MODEL,
        c.ENDPOINT,
        Column(
            "kind",
            "VARCHAR",
            "`external`: fold `all`'s model on patients that no fit saw. `selection`: the "
            "cross-validation score that chose the model, which is optimistic.",
        ),
        Column("n_patients", "INTEGER", "Patients evaluated."),
        Column("n_events", "INTEGER", "Their events."),
        Column("c_index", "DOUBLE", "Harrell's C. 0.5 is chance.", True),
        Column("c_low", "DOUBLE", "Start of the 95% bootstrap interval over patients.", True),
        Column("c_high", "DOUBLE", "Its end.", True),
    ),
    key=("cohort", "model", "endpoint", "kind"),
)


@Step(
    group="apply",
    writes=(RISK_SCORES,),
    reads=(HPC_COMPOSITIONS, COX_MODEL, COX_PATIENTS, SLIDES, TRAINING_SET),
    partitioned_by=("cohort", "fold"),
)
def risk_scores(work: Work) -> None:
    """Each patient's log hazard, and their risk group by the training patients' median."""
    from hpc_assets.survival.cox import RidgeCox

    terms, fitted_on = work.read(COX_MODEL), work.read(COX_PATIENTS)
    if terms.is_empty() or not work.only(HPC_COMPOSITIONS).rows:
        work.write(RISK_SCORES, RISK_SCORES.empty())
        return
    mean, sd, beta = (terms[name].to_numpy() for name in ("mean", "sd", "beta"))
    patients, clr = clr_matrix(work.read(HPC_COMPOSITIONS), terms["resolution"][0])
    log_hazard = RidgeCox(mean, sd, beta, converged=True).log_hazard(clr)
    threshold = float(np.median(fitted_on["log_hazard"]))
    training_slides = work.read(TRAINING_SET).join(fitted_on, on="patient_id", how="semi")
    seen = shared_patients(work.read(SLIDES).filter(status="pending"), training_slides)
    scores = patients.with_columns(
        model=pl.lit("hpc"),
        log_hazard=log_hazard,
        risk_group=pl.Series(np.where(log_hazard > threshold, "high", "low")),
        is_training=pl.col("patient_id").is_in(list(seen)),
    )
    work.facts["high_risk_above"] = threshold
    work.write(RISK_SCORES, scores)


@Step(
    group="apply",
    writes=(EVALUATION,),
    reads=(RISK_SCORES, OUTCOMES, PATIENTS, SLIDES, CHOSEN_MODEL, TRAINING_SET),
    settings=("discovery", "seed", "survival.endpoint", "survival.validation_arms"),
    checks={
        "cohorts_are_independent": "No patient of another cohort is in the training set.",
        "cohorts_can_be_evaluated": "Every other cohort has scored patients with events.",
    },
)
def evaluation(work: Work) -> None:
    """Harrell's C on each other cohort, and the selection score on the discovery cohort."""
    from hpc_assets.survival.evaluation import bootstrap_c, harrell_c

    study, chosen = work.study, work.read(CHOSEN_MODEL).row(0, named=True)
    if chosen["alpha"] is None:
        work.write(EVALUATION, EVALUATION.empty())
        return
    selection = (chosen["n_patients"], chosen["n_events"], chosen["selection_c_index"], None, None)
    rows: list[tuple[object, ...]] = []
    rows.append((study.discovery, "hpc", chosen["endpoint"], "selection", *selection))
    for cohort in sorted(set(study.cohorts) - {study.discovery}):
        patients = _validation_patients(work, cohort)
        time, event, score = (patients[n].to_numpy() for n in ("time_days", "event", "log_hazard"))
        c_index = harrell_c(time, event, score) if patients.height else None
        interval = bootstrap_c(time, event, score, study.seed) if c_index is not None else None
        if c_index is None:
            message = (
                f"No C-index: {len(time)} independent patients have a score and an outcome for "
                f"'{chosen['endpoint']}', with {event.sum()} events. Check the clinical table."
            )
            work.report("cohorts_can_be_evaluated", Problem(cohort, message))
        external = (len(time), int(event.sum()), c_index, *(interval or (None, None)))
        rows.append((cohort, "hpc", chosen["endpoint"], "external", *external))
    work.write(EVALUATION, EVALUATION.from_rows(rows))


def _validation_patients(work: Work, cohort: str) -> pl.DataFrame:
    shared = shared_patients(work.read(SLIDES).filter(cohort=cohort), work.read(TRAINING_SET))
    work.report("cohorts_are_independent", *overlap_problems(cohort, shared))
    return (
        _in_validation_arms(work, work.read(PATIENTS).filter(cohort=cohort))
        .filter(~pl.col("patient_id").is_in(list(shared)))
        .join(work.read(RISK_SCORES).filter(fold="all"), on=["cohort", "patient_id"])
        .join(follow_up(work, OUTCOMES), on=["cohort", "patient_id"])
        .sort("patient_id")
    )


def _in_validation_arms(work: Work, patients: pl.DataFrame) -> pl.DataFrame:
    wanted = work.study.survival.validation_arms
    present = patients["arm"].drop_nulls().unique().sort()
    if not wanted or present.is_empty():
        return patients
    cohort, listed = patients["cohort"][0], ", ".join(present)
    for arm in wanted:
        if arm.lower() not in present.str.to_lowercase():
            message = f"No arm '{arm}'. Check survival.validation_arms against: {listed}."
            work.report("cohorts_can_be_evaluated", Problem(cohort, message))
    if unknown := patients["arm"].null_count():
        message = f"{unknown} patients have no arm and are not evaluated. Fill in their arms."
        work.report("cohorts_can_be_evaluated", Problem(cohort, message))
    return patients.filter(pl.col("arm").str.to_lowercase().is_in([arm.lower() for arm in wanted]))
