"""An ordinary multivariable Cox model on the complete cases, with Efron's ties."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from hpc_assets.errors import NotEstimableError
from hpc_assets.survival.adjustment import Coded, Flags, adjustment
from hpc_assets.survival.cox import standardise
from hpc_assets.survival.efron import Floats
from hpc_assets.survival.inference import CoxFit, chi2_p, fit_cox, hazard_ratio, wald_interval
from hpc_assets.survival.proportional_hazards import proportional_hazards
from hpc_assets.survival.risk_sets import as_outcomes, as_strata

_EVENTS_PER_TERM = 10
_LABELS = pl.Schema(
    dict.fromkeys(("covariate", "level", "reference"), pl.String())
    | dict.fromkeys(("n_patients", "n_events"), pl.Int64())
)
_ESTIMATES = pl.Schema(dict.fromkeys(("hazard_ratio", "low", "high", "p"), pl.Float64()))


@dataclass(frozen=True)
class CoxTable:
    terms: pl.DataFrame
    """covariate, level, reference, n_patients, n_events, hazard_ratio, low, high, p (Wald).

    A numeric covariate's hazard ratio is per unit. A reference level has no row.
    """
    proportional_hazards: pl.DataFrame
    """covariate, chi2, df, p. The last row, with no covariate, is the global test."""
    n_patients: int
    n_events: int
    notes: list[str]
    """Whatever was changed or left out."""


def cox_table(
    covariates: pl.DataFrame,
    time: ArrayLike,
    event: ArrayLike,
    references: Mapping[str, str] = MappingProxyType({}),
    strata: ArrayLike | None = None,
) -> CoxTable:
    """The first column is the one of interest; another that cannot be estimated is left out.

    With `strata`, each stratum has its own baseline hazard.
    """
    if covariates.width == 0:
        raise ValueError("A Cox model needs at least one covariate.")
    times, events = as_outcomes(time, event, covariates.height)
    stratum = as_strata(strata, covariates.height)
    chosen = adjustment(covariates, times, events, stratum, references)
    complete = chosen.is_complete
    times, events, stratum = times[complete], events[complete], stratum[complete]
    # Standardising makes the checks on the fit independent of each covariate's units.
    scaled = standardise(np.hstack([each.x for each in chosen.covariates]))
    beta, se, _ = _fit(scaled.values, times, events, stratum)
    labels = _labels(chosen.covariates, events)
    terms = labels.hstack(_estimates(beta / scaled.sd, se / scaled.sd))
    names = terms["covariate"].to_list()
    tests = proportional_hazards(scaled.values, times, events, beta, names, stratum)
    n_events = int(events.sum())
    return CoxTable(
        terms, tests, len(times), n_events, chosen.notes + _cautions(terms, tests, n_events)
    )


def _fit(x: Floats, time: Floats, event: Flags, strata: NDArray[np.intp]) -> CoxFit:
    if event.sum() < x.shape[1]:
        raise NotEstimableError(
            f"The Cox model has {x.shape[1]} terms and only {event.sum()} events. "
            "Adjust for fewer covariates, or merge levels."
        )
    if (fit := fit_cox(x, time, event, strata)) is None:
        raise NotEstimableError(
            "The Cox model does not converge to finite hazard ratios. The usual cause is a "
            "monotone likelihood: a covariate, or a combination, separates those with an event "
            "from those still at risk. Adjust for fewer covariates, merge levels or add patients."
        )
    return fit


def _labels(covariates: list[Coded], event: Flags) -> pl.DataFrame:
    rows = []
    for coded in covariates:
        for term, values in zip(coded.terms, coded.x.T, strict=True):
            counted = event if term.level is None else event[values == 1]
            rows.append((*term, coded.reference, len(counted), int(counted.sum())))
    return pl.DataFrame(rows, _LABELS, orient="row")


def _estimates(betas: Floats, ses: Floats) -> pl.DataFrame:
    rows = [
        (hazard_ratio(beta), *wald_interval(beta, se), chi2_p((beta / se) ** 2, 1))
        for beta, se in zip(betas, ses, strict=True)
    ]
    return pl.DataFrame(rows, _ESTIMATES, orient="row")


def _cautions(terms: pl.DataFrame, tests: pl.DataFrame, n_events: int) -> list[str]:
    notes = []
    if n_events < _EVENTS_PER_TERM * len(terms):
        notes.append(
            f"There are under {_EVENTS_PER_TERM} events per term ({n_events} for {len(terms)}), "
            "so the hazard ratios may be exaggerated and the intervals unreliable."
        )
    extreme = terms.filter(pl.col("low").is_null() | pl.col("high").is_null())
    notes += [
        f"The hazard ratio of {name}, or a limit of it, is too extreme to store. Check its units."
        for name in extreme["covariate"].unique(maintain_order=True)
    ]
    if tests["p"].has_nulls():
        notes.append(
            "Proportional hazards could not be tested for every covariate, because the events fall "
            "at too few distinct times."
        )
    return notes
