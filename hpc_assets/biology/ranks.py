"""Ranks as whole numbers, whose products sum exactly in any order and on any number of threads."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

_COLUMNS_PER_BLOCK = 2048


def site_numbers(sites: Sequence[str | None] | None, patients: int) -> NDArray[np.intp]:
    """Number each patient's site from 0, in order of name.

    Patients without a site count as one more site. If fewer than two sites are named, there is
    nothing to adjust for, and every patient gets 0.
    """
    if sites is not None and len(sites) != patients:
        raise ValueError("Each patient needs a site, or None.")
    names = sorted({site for site in sites or () if site is not None})
    if sites is None or len(names) < 2:
        return np.zeros(patients, np.intp)
    numbers = {name: number for number, name in enumerate([*names, None])}
    return np.array([numbers[site] for site in sites], np.intp)


def rows_by_site(sites: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    return [np.flatnonzero(sites == site) for site in np.unique(sites)]


def ranks_within_site(values: NDArray[np.floating], sites: NDArray[np.intp]) -> NDArray[np.float32]:
    """Centred ranks among each site's patients, which no difference between sites can change.

    Each site's ranks are stretched to the variance of ranks among all patients, and rounded. The
    correlation of two such columns is then, but for ties and that rounding, the mean of the
    sites' Spearman correlations, weighted by their patients less one.
    """
    ranks, patients = np.empty(values.shape, np.float32), len(values)
    for rows in rows_by_site(sites):
        stretch = np.sqrt(patients * (patients + 1) / (len(rows) * (len(rows) + 1)))
        ranks[rows] = np.rint(centred_ranks(values[rows]) * np.float32(stretch))
    return ranks


def centred_ranks(values: NDArray[np.floating]) -> NDArray[np.float32]:
    """Twice each value's mid-rank in its column, less their mean. NaN gets 0, the middle rank."""
    ranks = np.zeros(values.shape, np.float32)
    for start in range(0, values.shape[1], _COLUMNS_PER_BLOCK):
        block = np.s_[:, start : start + _COLUMNS_PER_BLOCK]
        is_known = ~np.isnan(values[block])
        doubled = 2 * rankdata(values[block], axis=0, nan_policy="omit")
        ranks[block] = np.where(is_known, doubled - is_known.sum(axis=0) - 1, 0)
    return ranks


def sums_of_squares(ranks: NDArray[np.floating]) -> NDArray[np.float64]:
    sums: NDArray[np.float64] = np.einsum("ij,ij->j", ranks, ranks, dtype=np.float64)
    return sums
