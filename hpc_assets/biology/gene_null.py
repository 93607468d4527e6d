"""GSEA against permuted genes, with gseapy's definitions of NES, p and FDR.

gseapy walks past every gene for each set, permutation and ranking. Here a permutation only moves
the sets' own genes, and several rankings share the work of sorting them.
"""

from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from hpc_assets.biology.running_sum import DECIMALS, EnrichmentScores, weights_of

Floats = NDArray[np.float64]

_PERMUTATIONS_PER_JOB = 25


def gene_null(
    rho: NDArray[np.float32], scores: EnrichmentScores, permutations: int, seed: int, pool: Executor
) -> Floats:
    """From (rankings, genes) to (rankings, permutations, sets). All get the same permutations."""
    weights = weights_of(np.sort(rho)[:, ::-1])
    genes, gene_of = np.unique(scores.members, return_inverse=True)
    null = np.empty((len(rho), permutations, scores.n_sets))

    def fill(start: int) -> None:
        rng = np.random.default_rng([seed, start])
        for at in range(start, min(start + _PERMUTATIONS_PER_JOB, permutations)):
            drawn = rng.choice(rho.shape[1], len(genes), replace=False)
            places = scores.in_rank_order(drawn[gene_of])
            null[:, at] = scores.of_hits(places, weights.take(places, axis=1))

    list(pool.map(fill, range(0, permutations, _PERMUTATIONS_PER_JOB)))
    return null


def significance(es: Floats, null: Floats) -> tuple[Floats, Floats, Floats]:
    """Each set's NES, p and FDR within one ranking, from a null of shape (permutations, sets).

    A score is compared only with those of its sign. If its null has none, it is its own mean and
    p is 1. As in gseapy, the FDR is not made to fall as the NES grows.
    """
    es, null = es.round(DECIMALS), null.round(DECIMALS)
    nes, p, q = np.ones((3, len(es)))
    for sign, at, is_signed in ((1, es >= 0, null >= 0), (-1, es < 0, null < 0)):
        size, sizes, counts = np.abs(es), np.abs(null) * is_signed, is_signed.sum(axis=0)
        means = np.divide(sizes.sum(axis=0), counts, out=size.copy(), where=counts > 0)
        np.divide((is_signed & (sizes >= size)).sum(axis=0), counts, out=p, where=at & (counts > 0))
        seen, pooled = (size / means)[at], (sizes / means)[is_signed]
        nes[at] = sign * seen
        q[at] = np.minimum(_share_at_least(pooled, seen) / _share_at_least(seen, seen), 1)
    return nes, p, q


def _share_at_least(values: Floats, cuts: Floats) -> Floats:
    shares: Floats = (len(values) - np.searchsorted(np.sort(values), cuts)) / max(len(values), 1)
    return shares
