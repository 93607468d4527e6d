"""Folds of whole sites, so that a held-out patient's site is one that the model has not seen."""

from collections.abc import Mapping

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.survival.folds import Integers, kept_folds

Shares = NDArray[np.float64]
"""For each site or fold, its share of the patients and of the events."""

_STARTS = 20
_LEAST_GAIN = 1e-12
"""A smaller fall in the cost is rounding."""


def assign_site_folds(
    patients: pl.DataFrame, count: int, seed: int, kept: Mapping[str, str]
) -> dict[str, str]:
    """A fold, "0" to "count - 1", for each row of `patient_id`, `site` and `event`.

    A site stays in the fold of most of its `kept` patients, unless another fold would be empty.
    The others are placed to minimise the folds' squared shares of the patients and of the events.
    """
    if count < 1 or patients["patient_id"].is_duplicated().any():
        raise ValueError("Folds need a count of 1 or more, and one row for each patient.")
    if patients["site"].has_nulls():
        raise ValueError("Folds by site need a site for every patient.")
    if (sites := patients["site"].n_unique()) < count:
        raise ValueError(f"{count} folds by site need at least {count} sites, not {sites}.")
    ids = patients["patient_id"].to_list()
    site = np.unique(patients["site"].to_numpy(), return_inverse=True)[1]
    events = patients["event"].cast(pl.Float64).fill_null(0).to_numpy()
    totals = np.column_stack([np.bincount(site), np.bincount(site, events)])
    shares = totals / np.maximum(totals.sum(axis=0), 1)
    fold = _best_of_starts(_fixed(site, kept_folds(ids, count, kept), count), shares, count, seed)
    return dict(sorted(zip(ids, map(str, fold[site]), strict=True)))


def _fixed(site: Integers, kept: Integers, count: int) -> Integers:
    """Each site's fold by majority, the lowest on a tie; -1 if it is free to move."""
    votes = np.zeros((site.max() + 1, count), np.intp)
    np.add.at(votes, (site[kept >= 0], kept[kept >= 0]), 1)
    fold = np.where(votes.any(axis=1), votes.argmax(axis=1), -1)
    # Withdrawn or corrected sites can leave more empty folds than there are free sites to fill.
    for _ in range(count - len(np.unique(fold[fold >= 0])) - (fold < 0).sum()):
        held = np.bincount(fold[fold >= 0], minlength=count)
        sharing = np.flatnonzero((fold >= 0) & (held[fold] > 1))
        fold[sharing[votes[sharing].max(axis=1).argmin()]] = -1
    return fold


def _best_of_starts(fixed: Integers, shares: Shares, count: int, seed: int) -> Integers:
    """A local search can stall, so it starts from the largest site first and from random orders."""
    random, free = np.random.default_rng(seed), np.flatnonzero(fixed < 0)
    orders = [random.permutation(free) for _ in range(_STARTS)]
    orders[0] = orders[0][np.argsort(-shares[orders[0]].sum(axis=1), kind="stable")]
    folds = [
        _even_out(_deal(fixed, order, shares, count), order, shares, count) for order in orders
    ]
    return min(folds, key=lambda fold: float(np.square(_loads(fold, shares, count)).sum()))


def _loads(fold: Integers, shares: Shares, count: int) -> Shares:
    loads = np.zeros((count, 2))
    np.add.at(loads, fold[fold >= 0], shares[fold >= 0])
    return loads


def _deal(fixed: Integers, order: Integers, shares: Shares, count: int) -> Integers:
    """Each site goes where it adds least to the cost, which is an empty fold while there is one."""
    fold, loads = fixed.copy(), _loads(fixed, shares, count)
    for site in order:
        fold[site] = (loads * shares[site]).sum(axis=1).argmin()
        loads[fold[site]] += shares[site]
    return fold


def _even_out(fold: Integers, free: Integers, shares: Shares, count: int) -> Integers:
    """Makes the best move or swap until none lowers the cost. Emptying a fold never does."""
    # A move is a swap with an empty stand-in, of which each fold has one.
    moved = shares[free, None] - np.vstack([shares[free], np.zeros((count, 2))])
    while len(free):
        loads, partners = _loads(fold, shares, count), np.append(fold[free], np.arange(count))
        gain = (moved * (loads[fold[free], None] - loads[partners] - moved)).sum(axis=2)
        row, column = divmod(int(gain.argmax()), len(partners))
        if gain[row, column] < _LEAST_GAIN:
            break
        if column < len(free):
            fold[free[column]] = fold[free[row]]
        fold[free[row]] = partners[column]
    return fold
