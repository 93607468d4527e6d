"""UMAP (McInnes et al. 2018): a map in two dimensions of the tiles' fuzzy neighbour graph.

The objective, sampling and defaults are umap-learn's. That library compiles for longer, in every
process, than this takes to run. Here the edges are taken in batches, so that numpy can do the work.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from threadpoolctl import threadpool_limits

from hpc_assets.atlas.graph import fuzzy_graph
from hpc_assets.progress import progress

_NEIGHBOURS = 15
_EPOCHS = 300
_NEGATIVE_SAMPLES = 5
_A, _B = 1.5769, 0.8951
"""Similarity on the map is 1 / (1 + a d^2b). These fit a minimum distance of 0.1."""
_LONGEST_STEP = 4
_START_RADIUS = 10

Points = NDArray[np.complex64]
"""x + iy, so that one look-up fetches both."""


def umap_layout(z: NDArray[np.float32], seed: int) -> NDArray[np.float32]:
    """Coordinates of shape (tiles, 2)."""
    rng = np.random.default_rng(seed)
    edges = fuzzy_graph(z, _NEIGHBOURS).tocoo()
    points = _principal_plane(z, rng)
    for epoch in progress(range(_EPOCHS), _EPOCHS, "UMAP, epochs"):
        _run_epoch(points, edges, 1 - epoch / _EPOCHS, rng)
    return np.column_stack([points.real, points.imag])


def _principal_plane(z: NDArray[np.float32], rng: np.random.Generator) -> Points:
    """Unlike a spectral start, this also places the parts of a disconnected graph."""
    centred = z - z.mean(axis=0, dtype=np.float64)
    # The descent magnifies rounding, which in BLAS varies with the number of threads.
    with threadpool_limits(1):
        axes = np.linalg.eigh(centred.T @ centred).eigenvectors[:, ::-1][:, :2]
        plane = centred @ axes @ np.array([1, 1j])[: axes.shape[1]]
    plane *= _START_RADIUS / (np.abs(plane).max() or 1)
    # Tiles at one point would have no direction in which to part.
    jitter = rng.normal(0, 1e-3, (len(z), 2)) @ np.array([1, 1j])
    return np.asarray(plane + jitter, dtype=np.complex64)


def _run_epoch(
    points: Points, edges: sparse.coo_array, rate: float, rng: np.random.Generator
) -> None:
    """Takes each edge with its weight as the probability."""
    taken = rng.permutation(np.flatnonzero(rng.random(edges.nnz, np.float32) < edges.data))
    # Steps taken together overshoot, so a batch holds about one edge for every other tile.
    size = max(len(points) // 2, 1)
    for start in range(0, len(taken), size):
        batch = taken[start : start + size]
        heads, tails = edges.row[batch], edges.col[batch]
        pull = rate * _attraction(points[heads] - points[tails])
        np.add.at(points, heads, pull)
        np.add.at(points, tails, -pull)
        others = rng.integers(len(points), size=(_NEGATIVE_SAMPLES, len(batch)))
        np.add.at(points, heads, rate * _repulsion(points[heads] - points[others]).sum(axis=0))


def _attraction(offsets: Points) -> Points:
    """The gradient of log(similarity)."""
    squared = np.maximum(offsets.real**2 + offsets.imag**2, 1e-12)
    power = _A * squared**_B
    return _clipped(offsets * (-2 * _B * power / (squared * (1 + power))))


def _repulsion(offsets: Points) -> Points:
    """The gradient of log(1 - similarity), kept finite at no distance."""
    squared = offsets.real**2 + offsets.imag**2
    return _clipped(offsets * (2 * _B / ((1e-3 + squared) * (1 + _A * squared**_B))))


def _clipped(steps: Points) -> Points:
    return steps.view(np.float32).clip(-_LONGEST_STEP, _LONGEST_STEP).view(np.complex64)
