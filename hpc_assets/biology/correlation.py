"""Spearman correlation of each HPC's share with each measured feature."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import stats

from hpc_assets.biology.ranks import centred_ranks, sums_of_squares
from hpc_assets.errors import NotEstimableError

_FEWEST_PATIENTS = 3
"""The test has n - 2 degrees of freedom."""


def correlate(
    clr: NDArray[np.floating],
    values: NDArray[np.floating],
    features: Sequence[str],
    min_patients: int,
) -> pl.DataFrame:
    """A row for each HPC and feature, over the patients whose value is not NaN.

    `rho`, `p` and `q` are null where those patients are too few or either side is constant.
    """
    if values.shape != (len(clr), len(features)) or not np.isfinite(clr).all():
        raise ValueError("Each patient needs a finite composition and a column for each feature.")
    min_patients = max(min_patients, _FEWEST_PATIENTS)
    hpcs, counts = clr.shape[1], (~np.isnan(values)).sum(axis=0)
    if counts.max(initial=0) < min_patients:
        raise NotEstimableError(
            f"A correlation needs {min_patients} patients with both a composition and a value, and "
            f"no feature has more than {counts.max(initial=0)}. Check that the table names the "
            "same patients as the slides."
        )
    n = np.tile(counts, hpcs)
    rho = _pairwise_spearman(clr, values, min_patients).ravel()
    is_tested = ~np.isnan(rho)
    if not is_tested.any():
        raise NotEstimableError(
            "No correlation exists, because the features or the HPC shares are the same for all "
            "patients. Check the table's values, and that the atlas has more than one HPC."
        )
    p, q = np.full((2, len(rho)), np.nan)
    p[is_tested] = _two_sided_p(rho[is_tested], n[is_tested])
    q[is_tested] = stats.false_discovery_control(p[is_tested], method="bh")
    return pl.DataFrame(
        {
            "hpc": np.arange(hpcs, dtype=np.int32).repeat(len(features)),
            "feature": list(features) * hpcs,
            "n": n.astype(np.int32),
            "rho": rho,
            "p": p,
            "q": q,
        },
        nan_to_null=True,
    )


def _pairwise_spearman(
    clr: NDArray[np.floating], values: NDArray[np.floating], min_patients: int
) -> NDArray[np.float64]:
    """Of shape (HPCs, features). Features that lack the same patients share one ranking."""
    rho = np.full((clr.shape[1], values.shape[1]), np.nan)
    patterns, pattern_of = np.unique(~np.isnan(values.T), axis=0, return_inverse=True)
    for pattern, is_known in enumerate(patterns):
        if is_known.sum() >= min_patients:
            columns = np.flatnonzero(pattern_of == pattern)
            rho[:, columns] = _spearman(clr[is_known], values[np.ix_(is_known, columns)])
    return rho


def _spearman(left: NDArray[np.floating], right: NDArray[np.floating]) -> NDArray[np.float64]:
    x, y = centred_ranks(left).astype(np.float64), centred_ranks(right).astype(np.float64)
    scale = np.sqrt(np.outer(sums_of_squares(x), sums_of_squares(y)))
    rho: NDArray[np.float64] = np.clip(x.T @ y / np.where(scale > 0, scale, np.nan), -1, 1)
    return rho


def _two_sided_p(rho: NDArray[np.float64], n: NDArray[np.int64]) -> NDArray[np.float64]:
    """Student's t test, in the form that needs no division by zero at rho = 1."""
    p: NDArray[np.float64] = stats.beta.sf(rho**2, 1 / 2, (n - 2) / 2)
    return p
