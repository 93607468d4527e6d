"""The ridge Cox fit at many alphas, for cross-validation.

This has the same optimum as `fit_ridge_cox`. scikit-survival loops over patients in Python and
starts every fit from zero. Here each fit starts so near its optimum, extrapolated from those
before it, that one Hessian is usually enough.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.lapack import dpotrf, dpotrs
from threadpoolctl import ThreadpoolController

from hpc_assets.survival.cox import RidgeCox, penalties_of, standardise
from hpc_assets.survival.efron import EfronLoss, Floats, minimise
from hpc_assets.survival.risk_sets import as_outcomes

# Found once, since looking for the loaded libraries takes longer than a path of fits.
_BLAS = ThreadpoolController().select(user_api="blas")
_EXTRAPOLATED_FROM = 6
_TOLERANCE = 1e-14
"""On the fall in loss that a step promises. Tighter than Newton's, since its Hessian is older."""
_LEAST_SHRINKAGE = 10


def ridge_path(
    x: ArrayLike, time: ArrayLike, event: ArrayLike, alphas: ArrayLike, fixed: Sequence[float] = ()
) -> list[RidgeCox]:
    """One model for each alpha, in the order given. `fixed` has the first covariates' penalties."""
    scaled = standardise(x)
    patients, covariates = scaled.values.shape
    penalties = np.asarray(alphas, dtype=np.float64) * patients
    if not (penalties >= 0).all():
        raise ValueError("Every ridge penalty must be 0 or more.")
    times, events = as_outcomes(time, event, patients)
    models = [scaled.model(None)] * len(penalties)
    if patients < 2 or not events.any():
        return models
    loss = EfronLoss(scaled.values, times, events)
    falling = np.argsort(-penalties)
    own = penalties_of(np.nan, len(scaled.mean), fixed)[scaled.is_varying] * patients
    is_fixed = ~np.isnan(own)
    # On matrices this small, BLAS threads mostly wait for each other when the cores are busy.
    with _BLAS.limit(limits=1), np.errstate(all="ignore"):
        weights = _extrapolation(penalties[falling], int(events.sum()))
        # The optima so far, after enough zeros for the first to have predecessors.
        path = np.zeros((_EXTRAPOLATED_FROM + len(penalties), covariates))
        for step, at in enumerate(falling):
            before = path[step : step + _EXTRAPOLATED_FROM]
            penalty = np.where(is_fixed, own, penalties[at])
            beta = _polish(loss, penalty, np.where(is_fixed, before[-1], weights[step] @ before))
            if beta is None:
                beta = minimise(loss, penalty, before[-1])
            models[at] = scaled.model(beta)
            path[step + _EXTRAPOLATED_FROM] = before[-1] if beta is None else beta
    return models


def _extrapolation(penalties: Floats, deaths: int) -> Floats:
    """For each penalty, Lagrange's weights for the optima at those just before it.

    The polynomial is in log penalty, and fits beta * (penalty + deaths). That is nearly constant
    under a heavy penalty, because each death adds about 1 to the Hessian's diagonal.
    """
    earlier = np.arange(len(penalties))[:, None] + np.arange(-_EXTRAPOLATED_FROM, 0)
    known = penalties[np.maximum(earlier, 0)]
    gaps = np.log(known / penalties[:, None])
    factors = gaps[:, None, :] / (gaps[:, None, :] - gaps[:, :, None])
    is_used = (earlier >= 0)[:, None, :] & ~np.eye(_EXTRAPOLATED_FROM, dtype=np.bool_)
    weights = factors.prod(axis=2, where=is_used) * (known + deaths) / (penalties[:, None] + deaths)
    return np.where(earlier >= 0, weights, 0)


def _polish(loss: EfronLoss, penalty: Floats, beta: Floats) -> Floats | None:
    """Newton's steps with the Hessian at `beta`. None if they do not shrink quickly."""
    if len(beta) == 0 or not penalty.all():
        return None
    gradient, hessian = loss.derivatives(beta, penalty)
    factor, has_failed = dpotrf(hessian)
    allowed = np.inf
    while not has_failed:
        step, _ = dpotrs(factor, gradient)
        beta, promised = beta - step, gradient @ step
        if promised < _TOLERANCE:
            return beta
        if not promised < allowed:
            break
        gradient, allowed = loss.gradient(beta, penalty), promised / _LEAST_SHRINKAGE
    return None
