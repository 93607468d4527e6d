"""GSEA's enrichment score (Subramanian et al. 2005), for many rankings and sets at once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

LEAST_WEIGHT = 1e-30
"""Stands in for a score of 0, so that a set with no other scores weighs its genes equally."""


class EnrichmentScores:
    """The running sum turns only at a set's own genes, so it is computed only there."""

    def __init__(self, sets: Sequence[NDArray[np.intp]], n_genes: int) -> None:
        self._sizes = np.array([len(members) for members in sets])
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._members = np.concatenate(sets)
        self._set_of = np.arange(len(sets)).repeat(self._sizes)
        index = np.int32 if len(sets) * n_genes < 2**31 else np.int64
        self._offsets: NDArray[np.integer] = (self._set_of * n_genes).astype(index)
        self._hits_before = np.arange(len(self._members)) - self._starts[self._set_of]
        self._miss_step = 1 / (n_genes - self._sizes[self._set_of])
        self._places: NDArray[np.integer] = np.arange(n_genes, dtype=index)

    def __call__(self, scores: NDArray[np.float32]) -> NDArray[np.float64]:
        """From (rankings, genes) to (rankings, sets). A row at a time stays in the cache."""
        return np.array([self._of_ranking(row) for row in scores])

    def _of_ranking(self, scores: NDArray[np.float32]) -> NDArray[np.float64]:
        order = falling_order(scores)
        place_of = np.empty_like(self._places)
        place_of[order] = self._places
        # The offsets keep the sets apart, so one sort puts the genes of each in rank order.
        places = np.sort(place_of[self._members] + self._offsets) - self._offsets
        steps = np.maximum(np.abs(scores[order[places]]), LEAST_WEIGHT, dtype=np.float64)
        steps /= np.add.reduceat(steps, self._starts).repeat(self._sizes)
        # Each earlier set has added exactly 1.
        after_hit = np.cumsum(steps) - self._set_of - (places - self._hits_before) * self._miss_step
        top = np.maximum.reduceat(after_hit, self._starts)
        bottom = np.minimum.reduceat(after_hit - steps, self._starts)
        return np.where(top > -bottom, top, bottom)


def falling_order(scores: NDArray[np.float32]) -> NDArray[np.int64]:
    """A stable argsort from high to low, made of a plain sort, which is several times faster."""
    bits = (np.float32(0) - scores).view(np.int32)
    # Floats order as their bits do, once the magnitude of the negative ones is inverted.
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64)
    keys <<= 32
    keys |= np.arange(len(scores))
    keys.sort()
    keys &= 0xFFFFFFFF
    return keys
