"""UMAP's fuzzy simplicial set (McInnes et al. 2018) on exact nearest neighbours."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hpc_assets.atlas.neighbours import NeighbourSearch
from hpc_assets.atlas.shortlist import Groups

_BISECTIONS = 24
_LEAST_BANDWIDTH = 1e-3
"""As a share of the tile's mean neighbour distance, as in umap-learn."""


def fuzzy_graph(
    z: NDArray[np.float32], neighbours: int, device: str | None = None, groups: Groups = None
) -> sparse.csr_array:
    """Symmetric float32 edge weights. As in UMAP, a tile counts as one of its own `neighbours`.

    If the tiles have `groups`, such as their sites, every edge joins two different groups.
    """
    directed = _directed_graph(z, NeighbourSearch(z, neighbours, device, groups), groups)
    reverse = directed.T.tocsr()
    return directed + reverse - directed.multiply(reverse)


def _directed_graph(
    z: NDArray[np.float32], search: NeighbourSearch, groups: Groups
) -> sparse.csr_array:
    tiles, others = len(z), search.count - 1
    if others == 0:
        return sparse.csr_array((tiles, tiles), dtype=np.float32)
    columns = np.empty((tiles, others), np.int32)
    weights = np.empty((tiles, others), np.float32)

    def weigh(block: slice, nearest: NDArray[np.int32]) -> None:
        rows, distances = search.ranked(z[block], nearest)
        is_self = rows == np.arange(block.start, block.stop)[:, None]
        # Its group, or identical tiles, can keep a tile off its own list; then the last makes way.
        is_self[:, -1] |= ~is_self.any(axis=1)
        columns[block] = rows[~is_self].reshape(-1, others)
        weights[block] = _memberships(distances[~is_self].reshape(-1, others))

    search.each_block(z, weigh, "Neighbour graph", groups)
    # scipy would copy the columns to 64 bits to match 64-bit row starts.
    starts = np.arange(tiles + 1, dtype=np.int32 if columns.size < 2**31 else np.int64) * others
    graph = sparse.csr_array((weights.ravel(), columns.ravel(), starts), shape=(tiles, tiles))
    graph.sort_indices()
    return graph


def _memberships(distances: NDArray[np.float32]) -> NDArray[np.float32]:
    """exp(-(d - rho) / sigma), where rho is the distance to the nearest tile that differs."""
    count = distances.shape[1] + 1
    rho = np.min(distances, axis=1, keepdims=True, where=distances > 0, initial=np.inf)
    mean = distances.sum(axis=1, keepdims=True) / count
    excess = np.maximum(distances - rho, 0) / np.where(mean > 0, mean, 1)
    weights: NDArray[np.float32] = np.exp(-excess / _bandwidths(excess, float(np.log2(count))))
    return weights


def _bandwidths(excess: NDArray[np.float32], target: float) -> NDArray[np.float32]:
    """The sigma at which each row's weights sum to `target`, by bisection on a log scale."""
    low = np.full((len(excess), 1), _LEAST_BANDWIDTH, np.float32)
    # A row's excess averages under 2 in these units, so at 100 its weights are nearly all 1.
    high = np.full_like(low, 100)
    for _ in range(_BISECTIONS):
        middle = np.sqrt(low * high)
        # exp is slow where it underflows, and such terms add nothing.
        is_wide = np.exp(np.maximum(excess / -middle, -50)).sum(axis=1, keepdims=True) > target
        low, high = np.where(is_wide, low, middle), np.where(is_wide, middle, high)
    return low
