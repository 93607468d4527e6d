"""Choosing and fitting a ridge Cox model by cross-validation, and that whole search nested."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.errors import NotEstimableError
from hpc_assets.study.folds import Folds
from hpc_assets.survival.cox import RidgeCox, fit_ridge_cox, penalties_of, standardise
from hpc_assets.survival.dealing import inner_folds
from hpc_assets.survival.efron import Floats
from hpc_assets.survival.inference import LEAST_EVENTS, Z_95
from hpc_assets.survival.selection import Search, ranked_alphas, score_held_out


@dataclass(frozen=True)
class Chosen:
    alpha: float
    selection_c_index: float
    model: RidgeCox
    training: pl.DataFrame
    """The patients that it was fitted on, with their `log_hazard`."""

    @property
    def high_risk_above(self) -> float:
        return float(np.median(self.training["log_hazard"]))


def choose_and_fit(
    patients: pl.DataFrame, x: Floats, search: Search, n_clinical: int = 0
) -> Chosen:
    """The penalty that scores best over the patients' `fold`, fitted on them all.

    The first `n_clinical` covariates keep the penalty that they would get alone. Under one penalty
    for all, a few strong covariates would be shrunk as hard as many weak ones.
    """
    if (events := patients["event"].sum()) < LEAST_EVENTS:
        raise NotEstimableError(
            f"The {patients.height} training patients have {events} events, and a model needs "
            f"{LEAST_EVENTS}. Add follow-up, and `hpc run --refit`."
        )
    if not standardise(x).is_varying.any():
        raise NotEstimableError(
            "Every covariate is constant among the training patients. Check their values or, "
            "for HPCs, raise atlas.resolutions."
        )
    fixed: list[float] = []
    if n_clinical:
        fixed = [choose_and_fit(patients, x[:, :n_clinical], search).alpha] * n_clinical
    folds = patients["fold"].unique().sort()
    scores = pl.concat(score_held_out(patients, x, fold, search.alphas, fixed) for fold in folds)
    return fit_best(patients, x, ranked_alphas(scores, search.by), fixed)


def fit_best(
    patients: pl.DataFrame, x: Floats, ranked: pl.DataFrame, fixed: Sequence[float] = ()
) -> Chosen:
    """The first of the `ranked` penalties whose fit to all the patients converges."""
    if ranked.is_empty():
        raise NotEstimableError(
            "No penalty could be scored, since a fold needs events among both its training and its "
            "held-out patients. Lower folds.count, or add follow-up."
        )
    time, event = patients["time_days"].to_numpy(), patients["event"].to_numpy()
    for alpha, c_index in ranked["alpha", "c_index"].rows():
        model = fit_ridge_cox(x, time, event, penalties_of(alpha, x.shape[1], fixed))
        if model.converged:
            training = patients.with_columns(log_hazard=model.log_hazard(x))
            return Chosen(alpha, c_index, model, training)
    raise NotEstimableError(why_not_converged(event.sum(), ranked["alpha"].to_numpy().max()))


def score_fold(
    patients: pl.DataFrame,
    x: Floats,
    fold: str,
    search: Search,
    folds: Folds,
    seed: int,
    n_clinical: int = 0,
) -> tuple[Chosen, pl.DataFrame]:
    """Chooses and fits a model without one fold's patients, and then scores them once."""
    is_held_out = (patients["fold"] == fold).to_numpy()
    training = patients.filter(~is_held_out)
    training = training.with_columns(fold=inner_folds(training, folds, seed))
    chosen = choose_and_fit(training, x[~is_held_out], search, n_clinical)
    log_hazard = chosen.model.log_hazard(x[is_held_out])
    return chosen, with_risk(patients.filter(is_held_out), log_hazard, chosen.high_risk_above)


def with_risk(patients: pl.DataFrame, log_hazard: Floats, threshold: float) -> pl.DataFrame:
    is_high = log_hazard > threshold
    groups = pl.Series(np.where(is_high, "high", "low").tolist(), dtype=pl.String)
    return patients.with_columns(log_hazard=log_hazard, risk_group=groups)


def is_group_uncertain(
    margins: Floats, counts: Floats, weights: Floats, added_share: float
) -> NDArray[np.bool_]:
    """Whether other tiles of the same tissue could well have put a patient in the other group.

    `margins` are the log hazards less the threshold, `counts` the tiles by patient and HPC, and
    `weights` the log hazard ratios per unit of CLR. The standard error is the delta method's for
    independent tiles. Half a tile is added to each count, since an unseen HPC may still be there.
    """
    shares = (counts + 0.5) / (counts + 0.5).sum(axis=1, keepdims=True)
    slopes = (weights - weights.mean()) / (counts / counts.sum(axis=1, keepdims=True) + added_share)
    slopes -= (shares * slopes).sum(axis=1, keepdims=True)
    error = np.sqrt((shares * slopes**2).sum(axis=1) / counts.sum(axis=1))
    return np.asarray(np.abs(margins) < Z_95 * error)


def why_not_converged(events: int, alpha: float) -> str:
    return (
        f"The Cox fit on {events} events did not converge at alpha {alpha:.3g}. "
        "Raise the first value of survival.alpha_range, or add follow-up."
    )
