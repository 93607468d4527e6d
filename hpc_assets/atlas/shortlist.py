"""The reference rows that may be nearest to each query, from one float32 matrix product.

A row's score is |r|^2 - 2 q.r, its squared distance less the query's squared length. Keeping the
best in a heap would cost more than the product. So a random part of the rows gives each query a
threshold that enough rows should beat, and one comparison sifts each block in the cache.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_ROWS_PER_BLOCK = 1024
_PILOT_ROWS_PER_ROOT = 16
"""A larger pilot takes longer to rank, and a smaller one lets more rows through."""
_SDS_TO_SPARE = 4


class Shortlist(NamedTuple):
    scores: NDArray[np.float32]
    """A line for each query, in no order, filled up with infinity."""
    rows: NDArray[np.int32]
    floor: NDArray[np.float32]
    """No row that is left out scores less."""


Groups = NDArray[np.int32] | None
"""A group for each row or query. If there are any, a query gets no row of its own group."""
Shortlister = Callable[[NDArray[np.float32], int, Groups], Shortlist]
"""From queries with a last column of ones, how many rows each should get, and their groups."""


def take_groups(groups: Groups, at: NDArray[np.integer] | slice) -> Groups:
    return None if groups is None else groups[at]


def scoring_matrix(reference: NDArray[np.float32]) -> NDArray[np.float32]:
    squares = np.einsum("ij,ij->i", reference, reference, dtype=np.float64)
    return np.hstack([-2 * reference, squares[:, None]], dtype=np.float32)


class Sieve:
    """A `Shortlister` for the CPU. About one query in 10,000 gets fewer rows than were asked."""

    def __init__(self, matrix: NDArray[np.float32], groups: Groups = None) -> None:
        # The order changes only the time that a search takes.
        self._rows = np.random.default_rng(0).permutation(len(matrix)).astype(np.int32)
        self._matrix, self._groups = matrix[self._rows], take_groups(groups, self._rows)
        self._pilot = min(len(matrix), _PILOT_ROWS_PER_ROOT * math.isqrt(len(matrix)))

    def __call__(
        self, queries: NDArray[np.float32], width: int, groups: Groups = None
    ) -> Shortlist:
        scores = self._scores(queries, groups, slice(self._pilot))
        floor = self._threshold(scores, width)
        found = [_below(scores, floor, 0)]
        for start in range(self._pilot, len(self._matrix), _ROWS_PER_BLOCK):
            scores = self._scores(queries, groups, slice(start, start + _ROWS_PER_BLOCK))
            found.append(_below(scores, floor, start))
        query, place, score = map(np.concatenate, zip(*found, strict=True))
        # numpy sorts small integers in one pass.
        order = np.argsort(query.astype(np.min_scalar_type(len(queries) - 1)), kind="stable")
        counts = np.bincount(query, minlength=len(queries))
        is_filled = np.arange(max(width, counts.max())) < counts[:, None]
        shape = is_filled.shape
        listed = Shortlist(np.full(shape, np.inf, np.float32), np.zeros(shape, np.int32), floor)
        listed.scores[is_filled] = score[order]
        listed.rows[is_filled] = self._rows[place[order]]
        return listed

    def _scores(
        self, queries: NDArray[np.float32], groups: Groups, rows: slice
    ) -> NDArray[np.float32]:
        scores = queries @ self._matrix[rows].T
        if groups is not None and self._groups is not None:
            np.putmask(scores, groups[:, None] == self._groups[rows], np.inf)
        return scores

    def _threshold(self, scores: NDArray[np.float32], width: int) -> NDArray[np.float32]:
        expected = width * self._pilot / len(self._matrix)
        rank = int(expected + _SDS_TO_SPARE * math.sqrt(expected)) + 2
        if rank >= self._pilot:
            return np.full(len(scores), np.inf, np.float32)
        return np.partition(scores, rank, axis=1)[:, rank].copy()


def _below(
    scores: NDArray[np.float32], floor: NDArray[np.float32], start: int
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    at = np.flatnonzero(scores < floor[:, None])
    query = at // scores.shape[1]
    return query, at - query * scores.shape[1] + start, scores.take(at)
