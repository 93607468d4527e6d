"""Choosing and fitting the ridge Cox models, on pinned patients only."""

from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.errors import Problem
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.compositions import TRAINING_COMPOSITIONS, clr_of
from hpc_assets.pipeline.hpcs.resolution import (
    RESOLUTION_KNEES,
    RESOLUTION_SCORES,
    unsupervised_choice,
)
from hpc_assets.pipeline.inputs.folds import FOLDS
from hpc_assets.pipeline.inputs.training_set import TRAINING_OUTCOMES, follow_up
from hpc_assets.progress import progress
from hpc_assets.survival.cox import alpha_grid, fit_ridge_cox
from hpc_assets.survival.inference import LEAST_EVENTS
from hpc_assets.survival.nested import score_held_out, why_not_converged
from hpc_assets.survival.selection import choose

FEW_EVENTS = 20
SELECTION_C = Column(
    "selection_c_index",
    "DOUBLE",
    "Mean Harrell's C over the held-out folds. It chose the model, so it is optimistic.",
    is_nullable=True,
)

MODEL_SELECTION = Table(
    "model_selection",
    "Cross-validation of every resolution and penalty.",
    (
        c.RESOLUTION,
        c.ALPHA,
        c.HELD_OUT_FOLD,
        Column("c_index", "DOUBLE", "Harrell's C; null without a fit or a comparable pair.", True),
    ),
    key=("resolution", "alpha", "held_out_fold"),
)
CHOSEN_MODEL = Table(
    "chosen_model",
    "The resolution that schema `final` shows, and the penalty of the Cox models, in one row.",
    (
        c.ENDPOINT,
        c.RESOLUTION,
        c.ALPHA.or_null(),
        SELECTION_C,
        Column("n_patients", "INTEGER", "Pinned patients with a composition and an outcome."),
        Column("n_events", "INTEGER", "Their events."),
        replace(c.REASON, description="Why there is no Cox model, if there is none."),
    ),
    key=("endpoint",),
)
CHOSEN_RESOLUTION = Table(
    "chosen_resolution",
    "That resolution alone, so that a new penalty redoes no map or correlation.",
    (c.RESOLUTION,),
    key=("resolution",),
)
COX_MODEL = Table(
    "cox_model",
    "Ridge Cox coefficients. The log hazard is the sum of beta * (clr - mean) / sd.",
    (
        c.FOLD,
        c.RESOLUTION,
        c.HPC,
        Column("beta", "DOUBLE", "Log hazard ratio per standard deviation of the HPC's CLR."),
        Column("mean", "DOUBLE", "Mean CLR of the training patients."),
        Column("sd", "DOUBLE", "Its standard deviation, or 1 if it is constant."),
    ),
    key=("fold", "resolution", "hpc"),
)
COX_PATIENTS = Table(
    "cox_patients",
    "The patients that each Cox model was fitted on. Their median score divides the risk groups.",
    (c.FOLD, c.PATIENT_ID, c.LOG_HAZARD),
    key=("fold", "patient_id"),
)


@Step(
    group="fit",
    writes=(MODEL_SELECTION, CHOSEN_MODEL, CHOSEN_RESOLUTION),
    models=(CHOSEN_MODEL,),
    reads=(TRAINING_COMPOSITIONS, TRAINING_OUTCOMES, FOLDS, RESOLUTION_SCORES, RESOLUTION_KNEES),
    settings=(
        "survival.endpoint",
        "survival.alpha_range",
        "survival.alpha_count",
        "atlas.resolutions",
        "atlas.default_resolution",
    ),
    checks={"has_enough_events": f"A model could be chosen, on at least {FEW_EVENTS} events."},
    version=2,
)
def model_selection(work: Work) -> None:
    """The resolution and ridge penalty with the best mean C-index over the held-out folds.

    Without outcomes, the resolution scores choose.
    """
    study, compositions = work.study, work.read(TRAINING_COMPOSITIONS)
    usable = follow_up(work, TRAINING_OUTCOMES).join(compositions, on="patient_id", how="semi")
    events = int(usable["event"].sum())
    has_events = events >= LEAST_EVENTS
    scores = _cross_validate(work) if has_events else MODEL_SELECTION.empty()
    best = choose(scores.rename({"held_out_fold": "fold"}))
    resolution, alpha, c_index = best or (unsupervised_choice(work), None, None)
    reason = None if best else _why_no_model(work, usable.height, events)
    if reason or events < FEW_EVENTS:
        weak = f"The model rests on {events} events, so its scores are unstable. Add follow-up."
        work.report("has_enough_events", Problem(study.discovery, reason or weak))
    chosen = (study.survival.endpoint, resolution, alpha, c_index, usable.height, events, reason)
    work.write(MODEL_SELECTION, scores)
    work.write(CHOSEN_MODEL, CHOSEN_MODEL.from_rows([chosen]))
    work.write(CHOSEN_RESOLUTION, CHOSEN_RESOLUTION.from_rows([(resolution,)]))


def chosen_resolution(work: Work) -> float:
    return float(work.read(CHOSEN_RESOLUTION).item())


def alphas_of(work: Work) -> NDArray[np.float64]:
    settings = work.study.survival
    return np.unique(alpha_grid(*settings.alpha_range, settings.alpha_count))


@Step(
    group="fit",
    writes=(COX_MODEL, COX_PATIENTS),
    models=(COX_MODEL,),
    reads=(CHOSEN_MODEL, TRAINING_COMPOSITIONS, TRAINING_OUTCOMES, FOLDS),
    partitioned_by=("fold",),
    settings=("survival.endpoint",),
    checks={"fit_converged": "The fold's Cox model converged."},
)
def cox_model(work: Work) -> None:
    """Ridge Cox regression on the CLR of HPC compositions, without the fold's own patients."""
    resolution, alpha = work.read(CHOSEN_MODEL).select("resolution", "alpha").row(0)
    work.write(COX_MODEL, COX_MODEL.empty())
    work.write(COX_PATIENTS, COX_PATIENTS.empty())
    if alpha is None:
        return
    patients, clr = _followed(work, work.fold, resolution)
    is_training = (patients["fold"] != work.fold).to_numpy()
    training, clr = patients.filter(is_training), clr[is_training]
    model = fit_ridge_cox(clr, training["time_days"], training["event"], alpha)
    if not model.converged:
        message = why_not_converged(int(training["event"].sum()), alpha)
        work.report("fit_converged", Problem(f"fold {work.fold}", message))
        return
    terms = pl.DataFrame({"beta": model.beta, "mean": model.mean, "sd": model.sd})
    scores = training.select("patient_id", log_hazard=model.log_hazard(clr))
    work.facts |= {"alpha": alpha, "patients": training.height}
    work.write(COX_MODEL, terms.with_row_index("hpc").with_columns(resolution=resolution))
    work.write(COX_PATIENTS, scores)


def _followed(work: Work, fold: str, resolution: float) -> tuple[pl.DataFrame, NDArray[np.float64]]:
    """The pinned patients who have an outcome, and their CLR in this fold's own HPCs."""
    compositions = work.read(TRAINING_COMPOSITIONS).filter(fold=fold)
    patients = (
        follow_up(work, TRAINING_OUTCOMES)
        .join(work.read(FOLDS), on="patient_id")
        .join(compositions, on="patient_id", how="semi")
        .sort("patient_id")
    )
    return patients, clr_of(patients, compositions, resolution)


def _cross_validate(work: Work) -> pl.DataFrame:
    study, alphas = work.study, alphas_of(work)
    pairs = [(f, r) for f in study.fold_names if f != "all" for r in study.atlas.resolutions]
    parts = []
    for fold, resolution in progress(pairs, len(pairs), "Cross-validating folds and resolutions"):
        patients, clr = _followed(work, fold, resolution)
        # With one HPC, every patient has the same composition.
        if clr.shape[1] > 1 and 0 < (patients["fold"] == fold).sum() < patients.height:
            part = score_held_out(patients, clr, fold, alphas)
        else:
            part = pl.DataFrame({"alpha": alphas, "c_index": np.nan, "fold": fold}).fill_nan(None)
        parts.append(part.with_columns(resolution=resolution))
    return pl.concat(parts).rename({"fold": "held_out_fold"})


def _why_no_model(work: Work, patients: int, events: int) -> str:
    endpoint = work.study.survival.endpoint
    pinned = work.read(TRAINING_OUTCOMES)["endpoint"].unique().sort().to_list()
    if not pinned:
        cause = "No pinned patient has an outcome. Give a clinical table, and `hpc run --refit`."
    elif endpoint not in pinned:
        cause = f"No '{endpoint}' outcomes. Set survival.endpoint to one of: {', '.join(pinned)}."
    elif events < LEAST_EVENTS <= follow_up(work, TRAINING_OUTCOMES)["event"].sum():
        cause = f"Only {patients} patients have enough tiles. Lower survival.min_tiles."
    elif events < LEAST_EVENTS:
        cause = (
            f"The {patients} patients with enough tiles and an outcome have {events} events, and "
            f"a model needs {LEAST_EVENTS}. Add follow-up, and `hpc run --refit`."
        )
    else:
        cause = (
            "No candidate could be scored: a fold needs two HPCs, and events on both its sides. "
            "Raise atlas.resolutions, lower folds.count, or add follow-up."
        )
    return f"There is no Cox model, and so no risk score. {cause}"
