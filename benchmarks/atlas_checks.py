"""An atlas against independent answers: Leiden's objective, and a vote by brute force."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats
from scipy.spatial.distance import cdist


def quality(graph: sparse.csr_array, labels: NDArray[np.integer], resolution: float) -> float:
    """leidenalg's `RBConfigurationVertexPartition.quality`, without its graph of 7 GB."""
    members = sparse.csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels)))
    between = (members.T.tocsr() @ graph @ members).toarray()
    return float(between.trace() - resolution * (between.sum(axis=1) ** 2).sum() / between.sum())


def exact_votes(
    z: NDArray[np.float32], labels: NDArray[np.int32], tiles: NDArray[np.float32], neighbours: int
) -> NDArray[np.int32]:
    votes, reference = [], z.astype(np.float64)
    for block in np.split(tiles, range(100, len(tiles), 100)):
        nearest = np.argpartition(cdist(block, reference), neighbours, axis=1)[:, :neighbours]
        votes.append(stats.mode(labels[nearest], axis=1).mode)
    return np.concatenate(votes)
