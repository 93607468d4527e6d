"""The ridge Cox fit at many alphas, for cross-validation.

This has the same optimum as `fit_ridge_cox`. scikit-survival loops over patients in Python and
starts every fit from zero; here Newton's method is vectorised and starts from the last optimum.
"""

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from hpc_assets.survival.cox import RidgeCox, standardise
from hpc_assets.survival.efron import EfronLoss, minimise
from hpc_assets.survival.risk_sets import as_outcomes

# Found once, since looking for the loaded libraries takes longer than a path of fits.
_BLAS = ThreadpoolController().select(user_api="blas")


def ridge_path(
    x: ArrayLike, time: ArrayLike, event: ArrayLike, alphas: ArrayLike
) -> list[RidgeCox]:
    """One model for each alpha, in the order given."""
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
    start = np.zeros(covariates)
    # On matrices this small, BLAS threads mostly wait for each other when the cores are busy.
    with _BLAS.limit(limits=1), np.errstate(all="ignore"):
        for at in np.argsort(-penalties):
            beta = minimise(loss, penalties[at], start)
            if beta is not None:
                models[at], start = scaled.model(beta), beta
    return models
