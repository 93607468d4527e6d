"""SHAP values of a ridge Cox model, on the log hazard."""

import warnings

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpc_assets.errors import NotEstimableError
from hpc_assets.survival.cox import RidgeCox


def shap_values(model: RidgeCox, background: ArrayLike, x: ArrayLike) -> NDArray[np.float64]:
    """Patients by covariates. With the training patients as background, a row sums to its score."""
    with warnings.catch_warnings():
        # On import, shap builds colour maps with calls that matplotlib means to retire.
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        import shap

    if not model.converged:
        raise NotEstimableError(
            "The Cox model did not converge, so there is nothing to explain. Use a larger penalty."
        )
    training, patients = _standardised(model, background), _standardised(model, x)
    if len(training) == 0:
        raise ValueError("SHAP needs at least one background patient.")
    # By default shap would take a random 100 of them.
    masker = shap.maskers.Independent(training, max_samples=len(training))
    explainer = shap.LinearExplainer((model.beta, 0.0), masker)
    return np.asarray(explainer.shap_values(patients), dtype=np.float64)


def _standardised(model: RidgeCox, x: ArrayLike) -> NDArray[np.float64]:
    covariates = np.asarray(x, dtype=np.float64)
    if covariates.shape[1:] != model.beta.shape or not np.isfinite(covariates).all():
        raise ValueError(f"Expected {len(model.beta)} finite covariates for each patient.")
    return (covariates - model.mean) / model.sd
