from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from hpc_assets.study.subtyping import Subtyping
from hpc_assets.subtypes.spatial import join_count_test


def run(rows, columns, labels, stride=1, draws=99, seed=0):
    arrays = map(np.asarray, (rows, columns, labels))
    random = np.random.default_rng(seed)
    return join_count_test(*arrays, stride=stride, permutations=draws, random=random)


def tiled(field, overlap):
    """The best class in each of the overlapping windows, within a round outline."""
    step = round(4 * (1 - overlap))
    windows = sliding_window_view(field, (4, 4), axis=(0, 1))[::step, ::step]
    labels = windows.sum(axis=(3, 4)).argmax(axis=2)
    rows, columns = np.indices(labels.shape)
    inside = np.hypot(rows - rows.mean(), columns - columns.mean()) < len(labels) / 2
    return rows[inside], columns[inside], labels[inside]


@pytest.mark.parametrize("overlap", [0.25, 0.5, 0.75])
def test_the_level_holds_on_shuffled_maps_where_the_full_grid_overcalls(overlap):
    rng, stride = np.random.default_rng(0), Subtyping(overlap=overlap).strides_per_tile
    maps = [tiled(rng.random((40, 40, 4)), overlap) for _ in range(300)]
    p = np.array([run(*each, stride, seed=seed).p for seed, each in enumerate(maps)])
    assert 0.01 < np.mean(p <= 0.05) < 0.075
    assert np.mean([run(*each).p <= 0.05 for each in maps[:30]]) > 0.4


def test_faint_bands_are_found():
    rng, bands = np.random.default_rng(0), np.eye(4)[np.arange(40) // 10]
    maps = [tiled(rng.random((40, 40, 4)) + 0.18 * bands, 0.5) for _ in range(30)]
    assert np.mean([run(*each, 2).p <= 0.05 for each in maps]) > 0.9


def test_p_and_the_expected_share_equal_a_full_enumeration():
    cells, labels = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 2), (2, 2)], (0, 0, 1, 0, 1, 2)
    edges = [(0, 1), (1, 2), (0, 3), (2, 4), (4, 5)]
    joins = np.array([sum(p[a] == p[b] for a, b in edges) for p in permutations(labels)])
    found = run(*zip(*cells, strict=True), labels, draws=20_000)
    assert found[:4] == pytest.approx((6, 5, 3 / 5, joins.mean() / 5))
    assert found.p == pytest.approx(np.mean(joins >= 3), abs=0.007)


@given(
    st.dictionaries(st.tuples(st.integers(0, 5), st.integers(0, 5)), st.integers(0, 2), min_size=1),
    st.integers(1, 3),
)
def test_pairs_equal_brute_force_in_any_row_order(tiles, stride):
    kept = [cell for cell in tiles if not np.any(np.mod(cell, stride))]
    pairs = [(a, b) for a, b in combinations(kept, 2) if abs(complex(*a) - complex(*b)) == stride]
    columns = np.array([(*cell, label) for cell, label in tiles.items()]).T
    found = run(*columns, stride)
    same = np.mean([tiles[a] == tiles[b] for a, b in pairs]) if pairs else None
    assert found[:3] == (len(kept), len(pairs), same)
    assert (found.p is None) == (not pairs or len({tiles[cell] for cell in kept}) == 1)
    assert run(*columns[:, ::-1], stride) == found
