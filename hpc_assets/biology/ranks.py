"""Ranks as whole numbers, whose products sum exactly in any order and on any number of threads."""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

_COLUMNS_PER_BLOCK = 2048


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
