"""Harrell's C and its bootstrap interval. A higher score predicts an earlier death."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpc_assets.survival.bootstrap import percentile_interval, resamples
from hpc_assets.survival.risk_sets import as_groups, as_outcomes, as_scores, risk_sets

TIED_WITHIN = 1e-8
"""Scores this close are tied, as in scikit-survival."""
_MOST_COMPARED_DIRECTLY = 100_000
"""Pairs of patients. Beyond this, sorting is quicker than comparing them all."""


def harrell_c(
    time: ArrayLike, event: ArrayLike, score: ArrayLike, strata: ArrayLike | None = None
) -> float | None:
    """None if no pair is comparable: one needs a death that the other is known to outlive.

    With `strata`, only pairs within a stratum are compared, and their counts are pooled. Scores
    from the models of different folds share no scale, so a pair across folds would be noise.
    """
    pairs = _PooledPairs(time, event, score, strata)
    return pairs.concordance(np.ones(pairs.patients, np.intp))


def harrell_c_of_each(time: ArrayLike, event: ArrayLike, scores: ArrayLike) -> NDArray[np.float64]:
    """For each column of (patients, models), Harrell's C; NaN if no pair is comparable."""
    columns = np.asarray(scores, dtype=np.float64)
    sets = risk_sets(*as_outcomes(time, event, len(columns)))
    columns = as_scores(columns.ravel()).reshape(columns.shape)
    comparable = sets.outliving.sum()
    if comparable > _MOST_COMPARED_DIRECTLY:
        return np.array([harrell_c(time, event, each) for each in columns.T], dtype=np.float64)
    columns, halves = columns[sets.order], np.zeros(columns.shape[1])
    for dying, outliving in zip(columns[sets.deaths], sets.outliving, strict=True):
        halves += (columns[:outliving] < dying - TIED_WITHIN).sum(axis=0)
        halves += (columns[:outliving] <= dying + TIED_WITHIN).sum(axis=0)
    return halves / (2 * comparable if comparable else np.nan)


def bootstrap_c(
    time: ArrayLike,
    event: ArrayLike,
    score: ArrayLike,
    seed: int,
    draws: int = 1000,
    strata: ArrayLike | None = None,
) -> tuple[float, float] | None:
    """The 95% percentile interval over resampled patients, of the draws that have a C."""
    pairs = _PooledPairs(time, event, score, strata)
    return percentile_interval(map(pairs.concordance, resamples(pairs.patients, seed, draws)))


def c_difference(
    time: ArrayLike,
    event: ArrayLike,
    score: ArrayLike,
    other: ArrayLike,
    seed: int,
    draws: int = 1000,
    strata: ArrayLike | None = None,
) -> tuple[float, float, float] | None:
    """C(score) - C(other), and its 95% interval with both scored on the same resampled patients."""
    first, second = (_PooledPairs(time, event, each, strata) for each in (score, other))

    def difference(copies: NDArray[np.intp]) -> float | None:
        c, other_c = first.concordance(copies), second.concordance(copies)
        return None if c is None or other_c is None else c - other_c

    estimate = difference(np.ones(first.patients, np.intp))
    interval = percentile_interval(map(difference, resamples(first.patients, seed, draws)))
    return None if estimate is None or interval is None else (estimate, *interval)


class _PooledPairs:
    def __init__(
        self, time: ArrayLike, event: ArrayLike, score: ArrayLike, strata: ArrayLike | None
    ) -> None:
        scores = as_scores(score)
        self.patients = n = len(scores)
        times, events = as_outcomes(time, event, n)
        stratum = np.zeros(n, np.intp) if strata is None else as_groups(strata, n)
        members = (np.flatnonzero(stratum == each) for each in np.unique(stratum))
        self._strata = [(at, _Pairs(times[at], events[at], scores[at])) for at in members]

    def concordance(self, copies: NDArray[np.intp]) -> float | None:
        """C when each patient appears `copies` times."""
        counts = [pairs.count(copies[at]) for at, pairs in self._strata]
        comparable = sum(pairs for _, pairs in counts)
        return sum(halves for halves, _ in counts) / (2 * comparable) if comparable else None


class _Pairs:
    """Counts concordant pairs in n log n, with the sorting done once for all bootstrap draws.

    Those who outlive a death are a prefix of the risk order. By its binary digits, a prefix splits
    into at most one block of each size 2^level. With every block sorted by score, the patients in
    it who score below the death are the difference of two running totals.
    """

    def __init__(
        self, time: NDArray[np.float64], event: NDArray[np.bool_], scores: NDArray[np.float64]
    ) -> None:
        n = len(scores)
        self._sets = sets = risk_sets(time, event)
        scores = scores[sets.order]
        ranked = np.sort(scores)
        rank = np.searchsorted(ranked, scores)
        below = np.searchsorted(ranked, scores[sets.deaths] - TIED_WITHIN, side="left")
        not_above = np.searchsorted(ranked, scores[sets.deaths] + TIED_WITHIN, side="right")
        self._levels = []
        for level in range(n.bit_length()):
            keys = (np.arange(n) >> level) * n + rank
            order = np.argsort(keys)
            uses = np.flatnonzero(sets.outliving >> level & 1)
            block = (sets.outliving[uses] >> level) - 1
            cuts = np.searchsorted(keys[order], block * n + [below[uses], not_above[uses]])
            self._levels.append((order, sets.deaths[uses], block << level, cuts))

    def count(self, copies: NDArray[np.intp]) -> tuple[int, int]:
        """Twice the concordant pairs plus the tied ones, and the comparable pairs."""
        copies = copies[self._sets.order]
        running = np.zeros(len(copies) + 1, np.intp)
        np.cumsum(copies, out=running[1:])
        comparable = int(copies[self._sets.deaths] @ running[self._sets.outliving])
        halves = 0
        for order, deaths, start, (below, not_above) in self._levels:
            np.cumsum(copies[order], out=running[1:])
            halves += int(
                copies[deaths] @ (running[below] + running[not_above] - 2 * running[start])
            )
        return halves, comparable
