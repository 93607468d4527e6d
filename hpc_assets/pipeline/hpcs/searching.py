"""Where and how a sample's neighbours and clusters are found, by its size."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hpc_assets.cluster.devices import gpu_count
from hpc_assets.lake.step import Work

if TYPE_CHECKING:
    from scipy import sparse

_FEWEST_TILES_FOR_A_GPU = 20_000
"""A smaller sample is searched in about the time that torch and CUDA take to start."""


def search_device(work: Work, sampled_tiles: int) -> str | None:
    """The GPU to search on, if any. The results are the same without."""
    device = work.study.compute.device
    if sampled_tiles < _FEWEST_TILES_FOR_A_GPU or device == "cpu" or not gpu_count(device):
        return None
    from hpc_assets.encoder.device import choose_device

    return str(choose_device(device))


def find_clusters(
    work: Work, points: NDArray[np.float32], neighbours: int, resolutions: Sequence[float]
) -> tuple["sparse.csr_array", NDArray[np.int32]]:
    """The neighbour graph, and a column of labels for each resolution."""
    from hpc_assets.atlas.clustering import cluster_graph, is_quick
    from hpc_assets.atlas.graph import fuzzy_graph

    settings = work.study.atlas
    graph = fuzzy_graph(points, neighbours, search_device(work, len(points)))
    if coarsen := not (settings.leiden or is_quick(graph)):
        work.facts["is_coarsened"] = True
    return graph, cluster_graph(graph, resolutions, settings.iterations, work.study.seed, coarsen)
