"""Harrell's C and its bootstrap interval. A higher score predicts an earlier death."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpc_assets.survival.risk_sets import as_outcomes, risk_sets

_TIED_WITHIN = 1e-8
"""Scores this close are tied, as in scikit-survival."""


def harrell_c(time: ArrayLike, event: ArrayLike, score: ArrayLike) -> float | None:
    """None if no pair is comparable: one needs a death that the other is known to outlive."""
    pairs = _Pairs(time, event, score)
    return pairs.concordance(np.ones(pairs.patients, np.intp))


def bootstrap_c(
    time: ArrayLike, event: ArrayLike, score: ArrayLike, seed: int, draws: int = 1000
) -> tuple[float, float] | None:
    """The 95% percentile interval over resampled patients, of the draws that have a C."""
    pairs = _Pairs(time, event, score)
    random, n = np.random.default_rng(seed), pairs.patients
    copies = (np.bincount(random.integers(n, size=n), minlength=n) for _ in range(draws))
    values = [c for c in map(pairs.concordance, copies) if c is not None]
    if not values:
        return None
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


class _Pairs:
    """Counts concordant pairs in n log n, with the sorting done once for all bootstrap draws.

    Those who outlive a death are a prefix of the risk order. By its binary digits, a prefix splits
    into at most one block of each size 2^level. With every block sorted by score, the patients in
    it who score below the death are the difference of two running totals.
    """

    def __init__(self, time: ArrayLike, event: ArrayLike, score: ArrayLike) -> None:
        scores = np.asarray(score, dtype=np.float64)
        if scores.ndim != 1 or not np.isfinite(scores).all():
            raise ValueError("Every patient needs one finite score.")
        self.patients = n = len(scores)
        self._sets = sets = risk_sets(*as_outcomes(time, event, n))
        scores = scores[sets.order]
        ranked = np.sort(scores)
        rank = np.searchsorted(ranked, scores)
        below = np.searchsorted(ranked, scores[sets.deaths] - _TIED_WITHIN, side="left")
        not_above = np.searchsorted(ranked, scores[sets.deaths] + _TIED_WITHIN, side="right")
        self._levels = []
        for level in range(n.bit_length()):
            keys = (np.arange(n) >> level) * n + rank
            order = np.argsort(keys)
            uses = np.flatnonzero(sets.outliving >> level & 1)
            block = (sets.outliving[uses] >> level) - 1
            cuts = np.searchsorted(keys[order], block * n + [below[uses], not_above[uses]])
            self._levels.append((order, sets.deaths[uses], block << level, cuts))

    def concordance(self, copies: NDArray[np.intp]) -> float | None:
        """C when each patient appears `copies` times."""
        copies = copies[self._sets.order]
        running = np.zeros(self.patients + 1, np.intp)
        np.cumsum(copies, out=running[1:])
        comparable = int(copies[self._sets.deaths] @ running[self._sets.outliving])
        if comparable == 0:
            return None
        halves = 0
        for order, deaths, start, (below, not_above) in self._levels:
            np.cumsum(copies[order], out=running[1:])
            halves += int(
                copies[deaths] @ (running[below] + running[not_above] - 2 * running[start])
            )
        return halves / (2 * comparable)
