"""Choosing and fitting a ridge Cox model by cross-validation, and that whole search nested."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from hpc_assets.errors import NotEstimableError
from hpc_assets.study.folds import Folds
from hpc_assets.survival.cox import RidgeCox, fit_ridge_cox, standardise
from hpc_assets.survival.dealing import inner_folds
from hpc_assets.survival.efron import Floats
from hpc_assets.survival.inference import LEAST_EVENTS
from hpc_assets.survival.selection import choose, score_alphas

Candidates = Mapping[float | None, Floats]
"""Covariates at each resolution, a row for each patient. Clinical ones have no resolution."""


@dataclass(frozen=True)
class Chosen:
    resolution: float | None
    alpha: float
    selection_c_index: float
    model: RidgeCox
    training: pl.DataFrame
    """The patients that it was fitted on, with their `log_hazard`."""


def choose_and_fit(patients: pl.DataFrame, candidates: Candidates, alphas: Floats) -> Chosen:
    """The candidate with the best mean C over the patients' `fold`, fitted on them all."""
    time, event = patients["time_days"].to_numpy(), patients["event"].to_numpy()
    if event.sum() < LEAST_EVENTS:
        raise NotEstimableError(
            f"The {len(event)} training patients have {event.sum()} events, and a model needs "
            f"{LEAST_EVENTS}. Add follow-up, and `hpc run --refit`."
        )
    varying = {r: x for r, x in candidates.items() if standardise(x).is_varying.any()}
    if not varying:
        raise NotEstimableError(
            "Every covariate is constant among the training patients. Check their values or, "
            "for HPCs, raise atlas.resolutions."
        )
    best = choose(_cross_validate(patients, varying, alphas))
    if best is None:
        raise NotEstimableError(
            "No candidate could be scored, since a fold needs events on both its sides. "
            "Lower folds.count, or add follow-up."
        )
    resolution, alpha, c_index = best
    model = fit_ridge_cox(varying[resolution], time, event, alpha)
    if not model.converged:
        raise NotEstimableError(why_not_converged(event.sum(), alpha))
    training = patients.with_columns(log_hazard=model.log_hazard(varying[resolution]))
    return Chosen(resolution, alpha, c_index, model, training)


def score_fold(
    patients: pl.DataFrame,
    candidates: Candidates,
    fold: str,
    alphas: Floats,
    folds: Folds,
    seed: int,
) -> tuple[Chosen, pl.DataFrame]:
    """Chooses and fits a model without one fold's patients, and then scores them once."""
    is_held_out = (patients["fold"] == fold).to_numpy()
    training = patients.filter(~is_held_out)
    chosen = choose_and_fit(
        training.with_columns(fold=inner_folds(training, folds, seed)),
        {resolution: x[~is_held_out] for resolution, x in candidates.items()},
        alphas,
    )
    log_hazard = chosen.model.log_hazard(candidates[chosen.resolution][is_held_out])
    threshold = float(np.median(chosen.training["log_hazard"]))
    return chosen, with_risk(patients.filter(is_held_out), log_hazard, threshold)


def with_risk(patients: pl.DataFrame, log_hazard: Floats, threshold: float) -> pl.DataFrame:
    is_high = log_hazard > threshold
    groups = pl.Series(np.where(is_high, "high", "low").tolist(), dtype=pl.String)
    return patients.with_columns(log_hazard=log_hazard, risk_group=groups)


def score_held_out(patients: pl.DataFrame, x: Floats, fold: str, alphas: Floats) -> pl.DataFrame:
    """For each `alpha`, the `c_index` in this `fold` of a fit to the others; null without one."""
    test = (patients["fold"] == fold).to_numpy()
    time, event = patients["time_days"].to_numpy(), patients["event"].to_numpy()
    c_index = score_alphas(
        x[~test], time[~test], event[~test], x[test], time[test], event[test], alphas
    )
    return pl.DataFrame({"alpha": alphas, "c_index": c_index, "fold": fold}, nan_to_null=True)


def why_not_converged(events: int, alpha: float) -> str:
    return (
        f"The Cox fit on {events} events did not converge at alpha {alpha:.3g}. "
        "Raise the first value of survival.alpha_range, or add follow-up."
    )


def _cross_validate(patients: pl.DataFrame, candidates: Candidates, alphas: Floats) -> pl.DataFrame:
    return pl.concat(
        score_held_out(patients, x, fold, alphas).with_columns(
            resolution=pl.lit(resolution, pl.Float64)
        )
        for fold in patients["fold"].unique().sort()
        for resolution, x in candidates.items()
    )
