"""GSEA's enrichment score (Subramanian et al. 2005), for many rankings and sets at once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

LEAST_WEIGHT = 1e-30
"""Stands in for a score of 0, so that a set with no other scores weighs its genes equally."""
DECIMALS = 9
"""Scores that differ only by the rounding of their sums count as equal."""


class EnrichmentScores:
    """The running sum turns only at a set's own genes, so it is computed only there."""

    def __init__(self, sets: Sequence[NDArray[np.intp]], n_genes: int) -> None:
        self.n_sets = len(sets)
        self.members = np.concatenate(sets)
        self._sizes = np.array([len(members) for members in sets])
        self._starts = np.cumsum(self._sizes) - self._sizes
        set_of = np.arange(len(sets)).repeat(self._sizes)
        index = np.int32 if len(sets) * n_genes < 2**31 else np.int64
        self._offsets: NDArray[np.integer] = (set_of * n_genes).astype(index)
        self._sets_before = set_of.astype(np.float64)
        self._hits_before = (np.arange(len(set_of)) - self._starts[set_of]).astype(np.float64)
        self._miss_step = 1 / (n_genes - self._sizes[set_of])
        self._places: NDArray[np.integer] = np.arange(n_genes, dtype=index)

    def __call__(self, scores: NDArray[np.float32]) -> NDArray[np.float64]:
        """From (rankings, genes) to (rankings, sets)."""
        orders = falling_order(scores)
        places = np.empty((len(scores), len(self.members)), self._places.dtype)
        place_of, hits = np.empty_like(self._places), np.empty(places.shape, np.float32)
        for row, order in enumerate(orders):
            place_of[order] = self._places
            places[row] = self.in_rank_order(place_of.take(self.members))
            hits[row] = scores[row].take(order.take(places[row]))
        return self.of_hits(places, weights_of(hits))

    def in_rank_order(self, places: NDArray[np.integer]) -> NDArray[np.integer]:
        """Takes the place of each of `members` in a ranking, and sorts them within each set."""
        # The offsets keep the sets apart, so one sort serves them all.
        keys: NDArray[np.integer] = np.add(places, self._offsets, dtype=self._offsets.dtype)
        keys.sort()
        keys -= self._offsets
        return keys

    def of_hits(
        self, places: NDArray[np.integer], steps: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """From sorted places and their weights, which it overwrites, to (rankings, sets)."""
        steps /= np.add.reduceat(steps, self._starts, axis=1).repeat(self._sizes, axis=1)
        walk = np.cumsum(steps, axis=1)
        # Each earlier set has added exactly 1.
        walk -= self._sets_before
        walk -= (places - self._hits_before) * self._miss_step
        top = np.maximum.reduceat(walk, self._starts, axis=1)
        walk -= steps
        bottom = np.minimum.reduceat(walk, self._starts, axis=1)
        return np.where(top > -bottom, top, bottom)


def weights_of(scores: NDArray[np.float32]) -> NDArray[np.float64]:
    weights: NDArray[np.float64] = np.maximum(np.abs(scores), LEAST_WEIGHT, dtype=np.float64)
    return weights


def falling_order(scores: NDArray[np.float32]) -> NDArray[np.int64]:
    """A stable argsort from high to low, made of a plain sort, which is several times faster."""
    bits = (np.float32(0) - scores).view(np.int32)
    # Floats order as their bits do, once the magnitude of the negative ones is inverted.
    bits ^= (bits >> 31) & 0x7FFFFFFF
    keys = bits.astype(np.int64)
    keys <<= 32
    keys |= np.arange(scores.shape[-1])
    keys.sort()
    keys &= 0xFFFFFFFF
    return keys
