import tracemalloc

import faiss
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from hpc_assets.atlas import neighbours
from hpc_assets.atlas.neighbours import NeighbourSearch


def scattered(random, n):
    return random.normal(size=(n, 32))


def far_from_the_origin(random, n):
    return 1000 + random.normal(size=(n, 32))


def on_a_lattice(random, n):
    return random.integers(3, size=(n, 4))


def in_tight_distant_clumps(random, n):
    """Distances within a clump are far below what float32 resolves at this radius."""
    return random.choice([-100, 100], size=(n, 1)) + 1e-3 * random.normal(size=(n, 32))


def mostly_identical(random, n):
    return random.normal(size=(n, 32)) * (random.random((n, 1)) < 0.2)


def draw(kind, n, seed):
    return kind(np.random.default_rng(seed), n).astype(np.float32)


@pytest.mark.parametrize("count", [1, 30, 600, 1000])
@pytest.mark.parametrize(
    "kind",
    [scattered, far_from_the_origin, on_a_lattice, in_tight_distant_clumps, mostly_identical],
)
def test_matches_brute_force_with_ties_to_the_lower_row(kind, count):
    reference, queries = draw(kind, 600, 0), draw(kind, 80, 1)
    exact = cdist(queries, reference)
    expected = np.argsort(exact, axis=1, kind="stable")[:, :count]

    rows, distances = NeighbourSearch(reference, count)(queries)

    np.testing.assert_array_equal(rows, expected)
    np.testing.assert_allclose(distances, np.take_along_axis(exact, expected, 1), rtol=1e-6)


@pytest.mark.parametrize("kind", [scattered, in_tight_distant_clumps])
def test_threads_and_block_size_change_nothing(kind, monkeypatch):
    search, queries = NeighbourSearch(draw(kind, 300, 0), 10), draw(kind, 200, 1)
    threads = faiss.omp_get_max_threads()
    try:
        faiss.omp_set_num_threads(1)
        expected = search(queries)
        faiss.omp_set_num_threads(3)
        monkeypatch.setattr(neighbours, "_CANDIDATES_PER_BLOCK", 2000)
        np.testing.assert_equal(search(queries), expected)
    finally:
        faiss.omp_set_num_threads(threads)


def test_working_memory_follows_the_block(monkeypatch):
    monkeypatch.setattr(neighbours, "_CANDIDATES_PER_BLOCK", 20_000)
    search, queries = NeighbourSearch(draw(scattered, 200, 0), 5), draw(scattered, 30_000, 1)
    tracemalloc.start()
    try:
        rows, distances = search(queries)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # All the candidates at once would take over 20 MB.
    assert peak - rows.nbytes - distances.nbytes < 4e6


@pytest.mark.parametrize(
    ("reference", "count", "queries", "message"),
    [
        (np.ones((0, 2)), 1, np.ones((1, 2)), "at least one row"),
        (np.ones((3, 2)), 0, np.ones((1, 2)), "one neighbour"),
        (np.full((3, 2), np.inf), 1, np.ones((1, 2)), "finite"),
        (np.ones((3, 2)), 1, np.full((1, 2), np.nan), "finite"),
        (np.ones((3, 2)), 1, np.ones((1, 3)), "3 dimensions"),
    ],
)
def test_refuses_what_cannot_be_searched(reference, count, queries, message):
    with pytest.raises(ValueError, match=message):
        NeighbourSearch(reference, count)(queries)
