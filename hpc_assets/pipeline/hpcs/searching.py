"""Where and how a sample's neighbours and clusters are found, by its size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpc_assets.atlas.shortlist import Groups
from hpc_assets.cluster.devices import gpu_count
from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Work
from hpc_assets.pipeline.sharding import Frames, Source, shards_of_tables

if TYPE_CHECKING:
    from scipy import sparse

Result = TypeVar("Result")

_FEWEST_TILES_FOR_A_GPU = 20_000
"""A smaller sample is searched in about the time that torch and CUDA take to start."""


def find_clusters(
    work: Work,
    points: NDArray[np.float32],
    neighbours: int,
    resolutions: Sequence[float],
    groups: Groups = None,
) -> tuple["sparse.csr_array", NDArray[np.int32]]:
    """The neighbour graph, and a column of labels for each resolution."""
    from hpc_assets.atlas.clustering import cluster_graph, is_quick
    from hpc_assets.atlas.graph import fuzzy_graph

    settings, device = work.study.atlas, _wanted_device(work, len(points))
    with _turn_on(work, device):
        graph = fuzzy_graph(points, neighbours, _gpu_here(device), groups)
    if coarsen := not (settings.leiden or is_quick(graph, is_balanced=groups is not None)):
        work.facts["is_coarsened"] = True
    return graph, cluster_graph(graph, resolutions, settings.iterations, work.study.seed, coarsen)


def keep_winning_clusters(
    work: Work, points: NDArray[np.float32], labels: NDArray[np.int32], neighbours: int
) -> NDArray[np.int32]:
    """The labels without the clusters that win no tile's vote."""
    from hpc_assets.atlas.voting import without_empty_clusters

    with _turn_on(work, device := _wanted_device(work, len(points))):
        return without_empty_clusters(points, labels, neighbours, _gpu_here(device))


def searched_shards(
    work: Work,
    label: str,
    tables: Sequence[Table],
    keys: Mapping[str, str],
    source_of: Callable[[str], Source],
    load: Callable[[str | None], Callable[[Source], Frames]],
    sampled_tiles: int,
) -> dict[Table, dict[str, Path]]:
    """As `shards_of_tables`, for a search among `sampled_tiles`. `load` gets the GPU, if any."""
    device = _wanted_device(work, sampled_tiles)
    with _turn_on(work, device):
        loaded = partial(_load_here, load, device)
        return shards_of_tables(work, label, tables, keys, source_of, loaded, bool(device))


def _load_here(load: Callable[[str | None], Result], wanted: str | None) -> Result:
    return load(_gpu_here(wanted))


def _wanted_device(work: Work, sampled_tiles: int) -> str | None:
    """`compute.device`, if this machine has a GPU for it. The results are the same without."""
    name = work.study.compute.device
    return name if sampled_tiles >= _FEWEST_TILES_FOR_A_GPU and _gpu_here(name) else None


def _gpu_here(wanted: str | None) -> str | None:
    """Asked again where the search runs, since a worker may lack the GPU that the run has."""
    if not wanted or wanted == "cpu" or not gpu_count(wanted):
        return None
    from hpc_assets.encoder.device import choose_device

    return str(choose_device(wanted))


@contextmanager
def _turn_on(work: Work, device: str | None) -> Iterator[None]:
    """On a GPU, a search waits for training and embedding, as they do for each other."""
    with work.lake.lock("device") if device else nullcontext():
        yield
