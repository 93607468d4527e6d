"""Allowing for what out-of-fold scores have in common.

Fold j helps to fit the model that scores fold k, and fold k the one that scores fold j. Without any
signal, a statistic pooled over the folds is close to a sum of products of two folds' noise, in
which each product occurs twice. Its variance is then up to twice that of independent patients.
"""

import math

from hpc_assets.survival.inference import chi2_p

VARIANCE_FACTOR = 2
_STRETCH = math.sqrt(VARIANCE_FACTOR)


def widened(
    estimate: float, low: float, high: float, bounds: tuple[float, float] = (0, 1)
) -> tuple[float, float]:
    least, most = bounds
    return (
        max(least, estimate - _STRETCH * max(estimate - low, 0)),
        min(most, estimate + _STRETCH * max(high - estimate, 0)),
    )


def widened_ratio(ratio: float, low: float, high: float) -> tuple[float, float]:
    return ratio * (low / ratio) ** _STRETCH, ratio * (high / ratio) ** _STRETCH


def corrected_p(p: float) -> float:
    """For a chi-squared test with one degree of freedom."""
    from scipy.special import chdtri

    return chi2_p(chdtri(1, p) / VARIANCE_FACTOR, 1) if p > 0 else 0.0
