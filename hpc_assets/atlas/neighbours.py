"""Exact Euclidean nearest neighbours that depend on neither the batch nor the thread count.

faiss computes |q|^2 + |r|^2 - 2 q.r in float32, and how that rounds varies with both. So it only
proposes candidates. Their distances are computed again, pair by pair, and a query gets more
candidates until rounding cannot have hidden a nearer row.
"""

import copy
from collections.abc import Iterator

import faiss
import numpy as np
from numpy.typing import NDArray

_MARGIN = 16
_CANDIDATES_PER_BLOCK = 2**20
_VALUES_IN_CACHE = 2**16

# By default faiss avoids BLAS below 1,000 queries of 128 dimensions. A slide often has fewer tiles,
# and searching for them that way is up to eight times slower.
faiss.cvar.distance_compute_blas_threshold = 20


class NeighbourSearch:
    """Finds the `count` nearest reference rows, or all of them if there are fewer."""

    def __init__(self, reference: NDArray[np.float32], count: int) -> None:
        if count < 1 or len(reference) == 0:
            raise ValueError("A neighbour search needs at least one row and one neighbour.")
        self._reference = _finite_matrix(reference)
        self.count = min(count, len(reference))
        # Rounding grows with the distance from the origin, which centring keeps small.
        self._centre = self._reference.mean(axis=0, dtype=np.float64).astype(np.float32)
        self._rows = _first_copies(self._reference, self.count)
        self._index = faiss.IndexFlatL2(self._reference.shape[1])
        self._index.add(self._reference[self._rows] - self._centre)

    def narrowed(self, count: int) -> "NeighbourSearch":
        """A search for fewer neighbours, which shares this one's index."""
        search = copy.copy(self)
        search.count = min(count, self.count)
        return search

    def blocks(self, query_count: int) -> list[slice]:
        """Splits queries into blocks whose search takes a fixed amount of memory."""
        return list(_slices(query_count, _CANDIDATES_PER_BLOCK // (self.count + _MARGIN)))

    def __call__(
        self, queries: NDArray[np.float32]
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Rows and distances, each (queries, count): nearest first, ties to the lower row."""
        queries = _finite_matrix(queries)
        if queries.shape[1] != self._reference.shape[1]:
            raise ValueError(
                f"The queries have {queries.shape[1]} dimensions "
                f"and the reference has {self._reference.shape[1]}."
            )
        rows = np.empty((len(queries), self.count), np.int32)
        distances = np.empty(rows.shape, np.float32)
        is_certain = np.zeros(len(queries), np.bool_)
        width = self.count + _MARGIN
        while len(pending := np.flatnonzero(~is_certain)):
            width = min(width, len(self._rows))
            for block in _slices(len(pending), _CANDIDATES_PER_BLOCK // width):
                at = pending[block]
                rows[at], distances[at], is_certain[at] = self._rank(queries[at], width)
            width *= 4
        return rows, distances

    def _rank(
        self, queries: NDArray[np.float32], width: int
    ) -> tuple[NDArray[np.int32], NDArray[np.float64], NDArray[np.bool_]]:
        """The nearest among `width` candidates, and whether they are the nearest of all."""
        centred = queries - self._centre
        rough, found = self._index.search(centred, width)
        candidates = self._rows[np.sort(found, axis=1)]
        squared = _squared_distances(queries, self._reference, candidates)
        order = np.argsort(squared, axis=1, kind="stable")[:, : self.count]
        squared = np.take_along_axis(squared, order, axis=1)
        reach = squared[:, -1]
        is_certain = reach + _rounding_bound(centred, reach) < rough[:, -1]
        return (
            np.take_along_axis(candidates, order, axis=1),
            np.sqrt(squared),
            is_certain | (width == len(self._rows)),
        )


def _finite_matrix(z: NDArray[np.float32]) -> NDArray[np.float32]:
    if z.ndim != 2 or not np.isfinite(z).all():
        raise ValueError("Embeddings must be a matrix of finite numbers, one row for each tile.")
    return np.ascontiguousarray(z, dtype=np.float32)


def _slices(total: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, total)) for start in range(0, total, size))


def _first_copies(z: NDArray[np.float32], count: int) -> NDArray[np.int32]:
    """The rows with fewer than `count` identical rows before them.

    No other row can be a neighbour, and thousands of blank tiles would widen every search.
    """
    whole_rows = z.view(np.dtype((np.void, z.shape[1] * z.itemsize))).ravel()
    order = np.argsort(whole_rows, kind="stable")
    ordered = whole_rows[order]
    is_surplus = np.zeros(len(z), np.bool_)
    is_surplus[order[count:]] = ordered[count:] == ordered[:-count]
    return np.flatnonzero(~is_surplus).astype(np.int32)


def _squared_distances(
    queries: NDArray[np.float32], reference: NDArray[np.float32], candidates: NDArray[np.int32]
) -> NDArray[np.float64]:
    squared = np.empty(candidates.shape)
    values_per_query = candidates.shape[1] * reference.shape[1]
    for block in _slices(len(queries), _VALUES_IN_CACHE // values_per_query):
        difference = reference[candidates[block]].astype(np.float64)
        difference -= queries[block, None].astype(np.float64)
        # A sum along the last axis adds in one order whatever the other rows; BLAS does not.
        squared[block] = np.square(difference, out=difference).sum(axis=2)
    return squared


def _rounding_bound(
    centred: NDArray[np.float32], reach: NDArray[np.float64]
) -> NDArray[np.float64]:
    """The most that faiss can misjudge the squared distance of a row within `reach` of a query.

    A float32 sum of d products is off by at most d * eps / 2 of their absolute sum, which here is
    at most (|q| + |r|)^2, and such a row has |r| <= |q| + sqrt(reach). Centring adds a few eps.
    """
    length = np.linalg.norm(centred.astype(np.float64), axis=1)
    relative = (centred.shape[1] + 16) * float(np.finfo(np.float32).eps) / 2
    bound: NDArray[np.float64] = relative * (2 * length + np.sqrt(reach)) ** 2
    return bound
