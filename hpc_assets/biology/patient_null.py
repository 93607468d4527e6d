"""GSEA against permuted patients, which keeps the co-expression that permuting genes destroys."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from hpc_assets.biology.ranks import rows_by_site, sums_of_squares
from hpc_assets.biology.running_sum import DECIMALS, EnrichmentScores
from hpc_assets.threads import slices

_CORRELATIONS_PER_BLOCK = 2**22
_CORRELATIONS_IN_CACHE = 2**17
_BIN_WIDTH = 1e-4
_BINS = 200_000


class GeneCorrelations:
    """Spearman's rho with every gene, from centred ranks. None of them may be constant."""

    def __init__(self, gene_ranks: NDArray[np.float32]) -> None:
        # No partial sum of products exceeds (n + 1)^3 / 3, even of ranks that were rounded, and
        # float32 holds whole numbers up to 2^24.
        exact = np.float32 if (len(gene_ranks) + 1) ** 3 / 3 <= 2**24 else np.float64
        self._ranks: NDArray[np.floating] = np.asarray(gene_ranks, dtype=exact)
        self._lengths = np.sqrt(sums_of_squares(gene_ranks))
        self.n_genes = gene_ranks.shape[1]

    def __call__(self, hpc_ranks: NDArray[np.float32]) -> NDArray[np.float32]:
        """From (rankings, patients) to (rankings, genes)."""
        return np.concatenate([*self.in_pieces(hpc_ranks)])

    def in_pieces(self, hpc_ranks: NDArray[np.float32]) -> Iterator[NDArray[np.float32]]:
        """The product is quickest on many rows, and all that follows on few enough to cache."""
        for block in slices(len(hpc_ranks), _CORRELATIONS_PER_BLOCK // self.n_genes):
            ranks = hpc_ranks[block]
            products, lengths = ranks @ self._ranks, np.sqrt(sums_of_squares(ranks.T))[:, None]
            for piece in slices(len(ranks), _CORRELATIONS_IN_CACHE // self.n_genes):
                rho = products[piece] / self._lengths
                rho /= lengths[piece]
                yield rho.astype(np.float32)


def permuted_scores(
    hpc_ranks: NDArray[np.float32],
    correlations: GeneCorrelations,
    scores: EnrichmentScores,
    orders: NDArray[np.int32],
) -> NDArray[np.float64]:
    """One HPC's enrichment scores under each order of the patients, as (orders, sets)."""
    return np.concatenate([scores(rho) for rho in correlations.in_pieces(hpc_ranks[orders])])


def patient_orders(
    sites: NDArray[np.intp], permutations: int, rng: np.random.Generator
) -> NDArray[np.int32]:
    """The patients' true order, and then orders in which they are permuted within each site."""
    orders = np.tile(np.arange(len(sites), dtype=np.int32), (permutations + 1, 1))
    for rows in rows_by_site(sites):
        orders[1:, rows] = rng.permuted(orders[1:, rows], axis=1)
    return orders


class PooledNull:
    """The normalised scores of all HPCs, sets and orders, as a histogram of fixed size.

    As in GSEA, a score is compared only with those of its sign. The true order counts as one of
    the permutations, so no p or q is 0.
    """

    def __init__(self) -> None:
        self._counts = {sign: np.zeros(_BINS, np.int64) for sign in (1, -1)}

    def add(self, es: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Takes one HPC's (orders, sets), true order first, and gives each set's NES and p."""
        es = es.round(DECIMALS)
        nes, p = np.zeros(es.shape[1]), np.ones(es.shape[1])
        for sign, pooled in self._counts.items():
            sizes = np.maximum(sign * es, 0)
            is_signed = sizes > 0
            counts, at = is_signed.sum(axis=0), is_signed[0]
            normalised = sizes * counts / np.where(counts > 0, sizes.sum(axis=0), 1)
            nes[at] = sign * normalised[0, at]
            p[at] = (sizes >= sizes[0]).sum(axis=0)[at] / counts[at]
            pooled += np.bincount(_bins(normalised[is_signed]), minlength=_BINS)
        return nes, p

    def q_values(self, nes: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each of the NES that `add` gave, the least FDR of any threshold that it reaches."""
        q = np.ones(len(nes))
        for sign, pooled in self._counts.items():
            at = sign * nes > 0
            if at.any():
                bins = _bins(sign * nes[at])
                observed = _share_at_least(np.bincount(bins))
                rates = _share_at_least(pooled)[: len(observed)] / observed
                q[at] = np.minimum.accumulate(rates)[bins]
        return q


def _bins(sizes: NDArray[np.float64]) -> NDArray[np.intp]:
    return np.minimum(np.rint(sizes / _BIN_WIDTH), _BINS - 1).astype(np.intp)


def _share_at_least(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    shares: NDArray[np.float64] = np.cumsum(counts[::-1])[::-1] / counts.sum()
    return shares
