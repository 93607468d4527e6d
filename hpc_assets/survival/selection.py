"""Choosing the resolution and the ridge penalty by cross-validated Harrell's C."""

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from hpc_assets.survival.evaluation import harrell_c_of_each
from hpc_assets.survival.ridge_path import ridge_path

_TIED_WITHIN = 1e-12
"""Equal means can differ in their last digits when the folds contribute differently."""


def score_alphas(
    train_x: ArrayLike,
    train_time: ArrayLike,
    train_event: ArrayLike,
    test_x: ArrayLike,
    test_time: ArrayLike,
    test_event: ArrayLike,
    alphas: ArrayLike,
) -> NDArray[np.float64]:
    """The held-out C for each alpha; NaN if its fit did not converge or no pair is comparable."""
    models = ridge_path(train_x, train_time, train_event, alphas)
    # The models share their training patients, and so their scaling.
    scaled = (np.asarray(test_x, dtype=np.float64) - models[0].mean) / models[0].sd
    log_hazards = np.einsum("ij,kj->ik", scaled, np.array([model.beta for model in models]))
    c_index = harrell_c_of_each(test_time, test_event, log_hazards)
    return np.where([model.converged for model in models], c_index, np.nan)


def choose(scores: pl.DataFrame) -> tuple[float, float, float] | None:
    """The resolution, alpha and mean C of the best candidate, or None if none is eligible.

    `scores` has a row for each `fold`, `resolution` and `alpha`, whose `c_index` may be null or
    NaN. A candidate needs a score in every fold that scored any, or failing on a hard fold would
    raise its mean. Ties go to the lower resolution, then to the alpha nearest 1: C is flat at
    both ends of the grid, where the hazards would be shrunk to nothing or not shrunk at all.
    """
    scored = scores.filter(pl.col("c_index").is_not_nan()).sort("fold")
    best = (
        scored.group_by("resolution", "alpha")
        .agg(pl.col("c_index").mean(), folds=pl.col("fold").n_unique())
        .filter(pl.col("folds") == scored["fold"].n_unique())
        .filter(pl.col("c_index") >= pl.col("c_index").max() - _TIED_WITHIN)
        .sort("resolution", pl.col("alpha").log().abs(), "alpha")
    )
    if best.is_empty():
        return None
    return best["resolution"][0], best["alpha"][0], best["c_index"][0]
