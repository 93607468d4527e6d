"""Standard errors and Wald statistics of an unpenalised Cox fit, and whether they exist."""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from hpc_assets.survival.cox import standardise
from hpc_assets.survival.efron import EfronLoss, Floats

LEAST_EVENTS = 5
"""With fewer, a large-sample interval or test says nothing."""

_Z_95 = NormalDist().inv_cdf(0.975)
_LEAST_EIGENVALUE = 1e-8
"""Of a correlation matrix. Below this, a column is a combination of the others."""
_LEAST_INFORMATION = 1e-10
"""For each event, on standardised covariates. Less is rounding."""
_SETTLED_WITHIN = 0.01
"""On the change in a log hazard ratio between two patients that one more Newton step makes."""


def is_identifiable(x: Floats, time: Floats, event: NDArray[np.bool_]) -> bool:
    """Whether the columns are independent among those at risk at the first event.

    The partial likelihood sees no one else, and every later risk set lies within that one.
    """
    scaled = standardise(x[time >= time[event].min()])
    if not scaled.is_varying.all():
        return False
    correlation = scaled.values.T @ scaled.values / (len(scaled.values) - 1)
    return bool(np.linalg.eigvalsh(correlation)[0] > _LEAST_EIGENVALUE)


def covariance(loss: EfronLoss, x: Floats, beta: Floats) -> Floats | None:
    """The inverse of the observed information; None if `beta` is not a finite maximum.

    Optimisers also stop on a monotone likelihood, once it has flattened out. There each Newton step
    still moves some log hazard ratio by 1 or more, whereas at a maximum it moves next to nothing.
    """
    with np.errstate(all="ignore"):
        gradient, information = loss.derivatives(beta, 0)
    least = _LEAST_INFORMATION * len(loss.death_times)
    if not np.isfinite(information).all() or np.linalg.eigvalsh(information)[0] < least:
        return None
    inverse = np.linalg.inv(information).astype(np.float64)
    return inverse if np.ptp(x @ inverse @ gradient) < _SETTLED_WITHIN else None


def hazard_ratio(beta: float) -> float | None:
    """None if it is too large or too small for a float."""
    return float(np.exp(beta)) if abs(beta) < -np.log(np.finfo(np.float64).tiny) else None


def wald_interval(beta: float, se: float) -> tuple[float | None, float | None]:
    """The 95% limits of the hazard ratio."""
    return hazard_ratio(beta - _Z_95 * se), hazard_ratio(beta + _Z_95 * se)


def chi2_p(chi2: float, df: int) -> float:
    from scipy.special import chdtrc

    # Rounding can take a statistic of 0 just below it.
    return float(chdtrc(df, max(chi2, 0)))
