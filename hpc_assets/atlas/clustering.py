"""Leiden clusters of a sample of tiles, at several resolutions of one graph."""

from collections.abc import Sequence

import igraph
import leidenalg
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hpc_assets.progress import log, progress


def cluster_graph(
    weights: sparse.csr_array, resolutions: Sequence[float], iterations: int, seed: int
) -> NDArray[np.int32]:
    """Labels of shape (tiles, resolutions), numbered from 0 by falling cluster size."""
    graph = _as_igraph(sparse.triu(weights, k=1, format="coo"))
    log.info(f"Neighbour graph: {graph.vcount():,} tiles, {graph.ecount():,} edges")
    labels = np.empty((graph.vcount(), len(resolutions)), np.int32)
    for column in progress(range(len(resolutions)), len(resolutions), "Leiden resolutions"):
        labels[:, column] = _by_falling_size(_leiden(graph, resolutions[column], iterations, seed))
    return labels


def _as_igraph(edges: sparse.coo_array) -> igraph.Graph:
    graph = igraph.Graph(n=edges.shape[0])
    # Given an array, igraph would first build a Python list for every edge.
    graph.add_edges(zip(map(int, edges.row), map(int, edges.col), strict=True))
    graph.es["weight"] = edges.data.tolist()
    return graph


def _leiden(graph: igraph.Graph, resolution: float, iterations: int, seed: int) -> list[int]:
    partition = leidenalg.find_partition(
        graph,
        leidenalg.RBConfigurationVertexPartition,
        weights="weight",
        resolution_parameter=resolution,
        n_iterations=iterations,
        seed=seed % 2**31,  # leidenalg takes a C int.
    )
    return list(partition.membership)


def _by_falling_size(membership: Sequence[int]) -> NDArray[np.intp]:
    """Renumbers clusters. Among those of one size, the one with the earliest tile comes first."""
    _, first, cluster, size = np.unique(
        membership, return_index=True, return_inverse=True, return_counts=True
    )
    return np.argsort(np.lexsort((first, -size)))[cluster]
