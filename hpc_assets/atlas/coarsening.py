"""Leiden on a graph that is too large for leidenalg: its finest levels, down to one that is not."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hpc_assets.atlas.moves import Level, Nodes, move_nodes, refine

Finisher = Callable[[sparse.csr_array, Nodes, int], Nodes]
"""Improves the labels of a small graph, given a seed."""

_EDGES_TO_FINISH = 20_000


def leiden_by_levels(
    graph: sparse.csr_array, resolution: float, iterations: int, seed: int, finish: Finisher
) -> Nodes:
    rng = np.random.default_rng(seed)

    def improve(graph: sparse.csr_array, labels: Nodes) -> Nodes:
        if graph.nnz <= 2 * _EDGES_TO_FINISH:
            return finish(graph, labels, int(rng.integers(2**31)))
        level = _level(graph, resolution)
        move_nodes(level, labels, _shuffled(labels, rng))
        firsts, groups = _numbered(refine(level, labels, _shuffled(labels, rng)))
        if len(firsts) == len(labels):
            return labels
        return improve(_merged(graph, groups), _numbered(labels[firsts])[1])[groups]

    labels = np.arange(graph.shape[0], dtype=np.int32)
    for _ in range(iterations):
        labels = improve(graph, labels)
    return labels


def _level(graph: sparse.csr_array, resolution: float) -> Level:
    strengths = (graph @ np.ones(graph.shape[0], np.float32)).astype(np.float64)
    ends = graph.indices.astype(np.int32, copy=False).view(np.uint32)
    scale = float(resolution / strengths.sum())
    return Level(graph.indptr.astype(np.int64), ends, graph.data, strengths, scale)


def _shuffled(labels: Nodes, rng: np.random.Generator) -> Nodes:
    return rng.permutation(len(labels)).astype(np.int32)


def _numbered(labels: Nodes) -> tuple[NDArray[np.int32], Nodes]:
    names, numbers = np.unique(labels, return_inverse=True)
    return names, numbers.astype(np.int32)


def _merged(graph: sparse.csr_array, groups: Nodes) -> sparse.csr_array:
    """A node for each group. The edges within one become its loop."""
    nodes = np.arange(len(groups), dtype=np.int32)
    members = sparse.csr_array((np.ones(len(groups), np.float32), (nodes, groups)))
    return members.T.tocsr() @ graph @ members
