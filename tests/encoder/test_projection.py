import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from hpc_assets.encoder.projection import fit_projection

RNG = np.random.default_rng(0)
ROWS = (50 + RNG.normal(size=(300, 12)) * np.arange(1, 13) @ RNG.normal(size=(12, 12))).astype("f4")


@given(st.lists(st.integers(0, 300), max_size=6), st.integers(2, 11))
def test_it_is_scikit_learns_pca_however_the_rows_are_split(cuts, dimensions):
    project, kept = fit_projection(np.split(ROWS, sorted(cuts)), 12, dimensions)
    pca = PCA(dimensions, svd_solver="full").fit(ROWS.astype(float))
    assert project(ROWS) == pytest.approx(pca.transform(ROWS.astype(float)), abs=1e-3)
    assert kept == pytest.approx(pca.explained_variance_ratio_.sum())


def test_narrow_features_stay_as_they_are():
    project, kept = fit_projection([ROWS], 12, 12)
    assert np.array_equal(project(ROWS), ROWS)
    assert kept == 1
