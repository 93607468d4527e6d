from collections import Counter
from itertools import combinations

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist, pdist

from hpc_assets.atlas import paga
from hpc_assets.atlas.paga import (
    connectivities,
    edge_counts,
    least_spacing,
    paga_layout,
    super_clusters,
)


def random_graph(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(5, size=70)
    chance = np.where(abs(labels[:, None] - labels) <= 1, 0.4, 0.02)
    upper = np.triu(rng.random((70, 70)) * (rng.random((70, 70)) < chance), k=1)
    return upper + upper.T, labels


def links(rows):
    schema = {"hpc": pl.Int32, "other_hpc": pl.Int32, "connectivity": pl.Float64}
    return pl.DataFrame(rows, schema, orient="row")


def cliques(*groups):
    return [(*pair, 0.9) for group in groups for pair in combinations(group, 2)]


@pytest.mark.parametrize("block", [1, 200, 10**6])
def test_each_edge_is_counted_once(block, monkeypatch):
    monkeypatch.setattr(paga, "_ENTRIES_PER_BLOCK", block)
    graph, labels = random_graph(0)

    edges = edge_counts(sparse.csr_array(graph), labels)

    pairs = (sorted(labels[[i, j]]) for i, j in combinations(range(70), 2) if graph[i, j])
    assert {(one, other): n for one, other, n in edges.rows()} == Counter(map(tuple, pairs))


@given(st.integers(0, 1000))
def test_connectivity_matches_the_statistic_on_directed_edges(seed):
    graph, labels = random_graph(seed)

    found = connectivities(edge_counts(sparse.csr_array(graph), labels), np.bincount(labels))

    expected = {}
    for i, j in combinations(range(5), 2):
        a, b, is_edge = labels == i, labels == j, graph > 0
        between = is_edge[a][:, b].sum() + is_edge[b][:, a].sum()
        by_chance = is_edge[a].sum() * b.sum() / 69 + is_edge[b].sum() * a.sum() / 69
        if between:
            expected[i, j] = min(between / by_chance, 1)
    assert {(i, j): value for i, j, value in found.rows()} == pytest.approx(expected)


@pytest.mark.parametrize("tiles", [1, 3])
def test_a_graph_without_edges_leaves_every_hpc_alone(tiles):
    edges = edge_counts(sparse.csr_array((tiles, tiles)), np.arange(tiles))

    found = connectivities(edges, np.ones(tiles, int))

    assert found.is_empty()
    assert super_clusters(found, tiles, 0).tolist() == list(range(tiles))
    assert paga_layout(found, tiles, 0).shape == (tiles, 2)


def test_super_clusters_follow_strong_links_in_order_of_their_lowest_hpc():
    weak = [(i, j, 0.01) for i in (0, 3, 5) for j in (6, 7)]

    found = super_clusters(links(cliques([0, 3, 5], [2, 4, 6, 7]) + weak), 9, seed=2**40)

    assert found.tolist() == [0, 1, 2, 0, 2, 0, 2, 2, 3]


@pytest.mark.parametrize("hpcs", [2, 3, 47, 100])
@pytest.mark.parametrize("density", [0, 0.02, 0.2, 1])
def test_discs_never_overlap(hpcs, density):
    rng = np.random.default_rng(0)
    pairs = [pair for pair in combinations(range(hpcs), 2) if rng.random() < density]

    places = paga_layout(links([(*pair, rng.random() ** 4) for pair in pairs]), hpcs, 0)

    assert ((places >= 0) & (places <= 1)).all()
    assert pdist(places).min() >= least_spacing(hpcs)


def test_a_chain_is_folded_enough_to_part_its_discs():
    places = paga_layout(links([(i, i + 1, 1.0) for i in range(99)]), 100, 0)

    assert pdist(places).min() >= least_spacing(100)


def test_disconnected_parts_keep_together():
    found = links(cliques(range(6), range(6, 12)))

    places = paga_layout(found, 13, 0)

    assert pdist(places[:6]).mean() < 0.6 * cdist(places[:6], places[6:12]).mean()
    np.testing.assert_array_equal(places, paga_layout(found, 13, 0))
