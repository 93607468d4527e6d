"""Ridge Cox regression with Efron's ties, fitted by scikit-survival."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpc_assets.survival.efron import Penalty
from hpc_assets.survival.risk_sets import as_outcomes

_LEAST_SD = 1e-12
"""A column that varies less than this holds only rounding, which scaling would amplify."""


@dataclass(frozen=True)
class RidgeCox:
    mean: NDArray[np.float64]
    sd: NDArray[np.float64]
    """1 for a constant covariate."""
    beta: NDArray[np.float64]
    """Per standardised covariate. All 0 if the fit did not converge."""
    converged: bool

    def log_hazard(self, x: ArrayLike) -> NDArray[np.float64]:
        covariates = np.ascontiguousarray(x, dtype=np.float64)
        # A matrix product rounds differently with the number of rows, which could move a patient
        # across the median cut.
        score: NDArray[np.float64] = ((covariates - self.mean) / self.sd * self.beta).sum(axis=1)
        return score


@dataclass(frozen=True)
class Standardised:
    """Training covariates, scaled as lifelines scales them: by the SD with n - 1."""

    mean: NDArray[np.float64]
    sd: NDArray[np.float64]
    is_varying: NDArray[np.bool_]
    values: NDArray[np.float64]
    """The varying columns only."""

    def model(self, coefficients: NDArray[np.float64] | None) -> RidgeCox:
        beta = np.zeros(len(self.mean))
        if coefficients is not None:
            beta[self.is_varying] = coefficients
        return RidgeCox(self.mean, self.sd, beta, converged=coefficients is not None)


def alpha_grid(low: float, high: float, count: int) -> NDArray[np.float64]:
    return np.geomspace(low, high, count, dtype=np.float64)


def standardise(x: ArrayLike) -> Standardised:
    covariates = np.ascontiguousarray(x, dtype=np.float64)
    if covariates.ndim != 2 or not np.isfinite(covariates).all():
        raise ValueError("Covariates must be a matrix of finite numbers, one row for each patient.")
    mean = covariates.sum(axis=0) / max(len(covariates), 1)
    centred = covariates - mean
    sd = np.sqrt(np.square(centred).sum(axis=0) / max(len(covariates) - 1, 1))
    is_varying = sd > _LEAST_SD * np.maximum(np.abs(mean), 1)
    sd[~is_varying] = 1
    return Standardised(mean, sd, is_varying, (centred / sd)[:, is_varying])


def penalties_of(alpha: float, covariates: int, fixed: Sequence[float]) -> NDArray[np.float64]:
    """A penalty for each covariate: those that are `fixed` for the first, and then `alpha`."""
    return np.array([*fixed, *[alpha] * (covariates - len(fixed))])


def fit_ridge_cox(x: ArrayLike, time: ArrayLike, event: ArrayLike, alpha: Penalty) -> RidgeCox:
    """Fits standardised covariates. `alpha` is lifelines' `penalizer`: a penalty per patient."""
    scaled = standardise(x)
    penalty = np.broadcast_to(alpha, len(scaled.mean))[scaled.is_varying] * len(scaled.values)
    return scaled.model(cox_coefficients(scaled.values, time, event, penalty))


def cox_coefficients(
    x: NDArray[np.float64], time: ArrayLike, event: ArrayLike, penalty: Penalty
) -> NDArray[np.float64] | None:
    """Maximises log partial likelihood - penalty / 2 * |beta|^2, on the covariates as given.

    `penalty` is R's `theta` and scikit-survival's `alpha`. None means that no maximum was found.
    """
    # scikit-survival takes seconds to import, and scoring with a fitted model does not need it.
    from sksurv.linear_model import CoxPHSurvivalAnalysis
    from sksurv.util import Surv

    penalties = np.full(x.shape[1], penalty, np.float64)
    if not np.all(np.asarray(penalty) >= 0):
        raise ValueError(f"The ridge penalty must be 0 or more, not {penalty}.")
    times, events = as_outcomes(time, event, len(x))
    if len(x) < 2 or not events.any():
        return None
    if x.shape[1] == 0:
        return np.zeros(0)
    outcomes = Surv.from_arrays(events, times)
    model = CoxPHSurvivalAnalysis(alpha=penalties, ties="efron")
    # An overflow in a trial step is harmless if the fit recovers, and raises if it does not.
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="ignore"):
        warnings.simplefilter("always")
        try:
            model.fit(x, outcomes)
        except ValueError:  # A singular Hessian, or a step that is not finite.
            return None
    beta: NDArray[np.float64] = model.coef_
    return beta if np.isfinite(beta).all() and not _reports_failure(caught) else None


def _reports_failure(caught: list[warnings.WarningMessage]) -> bool:
    from scipy.linalg import LinAlgWarning
    from sklearn.exceptions import ConvergenceWarning

    return any(issubclass(each.category, ConvergenceWarning | LinAlgWarning) for each in caught)
