import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hpc_assets.biology.correlation import correlate
from hpc_assets.errors import NotEstimableError


@given(seed=st.integers(0, 1000), patients=st.integers(8, 40), missing=st.floats(0, 0.7))
def test_each_pair_matches_scipy_on_its_own_patients(seed, patients, missing):
    rng = np.random.default_rng(seed)
    clr = rng.normal(size=(patients, 3)).round(1)
    values = rng.integers(4, size=(patients, 4)).astype(float)
    values[rng.random(values.shape) < missing] = np.nan
    values[:, 0] = clr[:, 0] + rng.normal(size=patients)

    result = correlate(clr, values, "abcd", min_patients=5)

    assert result.height == 12
    for hpc, feature, n, rho, p in result["hpc", "feature", "n", "rho", "p"].rows():
        y = values[:, "abcd".index(feature)]
        x, y = clr[~np.isnan(y), hpc], y[~np.isnan(y)]
        assert n == len(y)
        if n < 5 or np.ptp(x) == 0 or np.ptp(y) == 0:
            assert (rho, p) == (None, None)
        else:
            assert (rho, p) == pytest.approx(tuple(stats.spearmanr(x, y)), abs=1e-9)


def test_q_is_benjamini_yekutieli_and_the_papers_is_benjamini_hochberg_over_the_pairs_that_exist():
    rng = np.random.default_rng(0)
    clr = rng.normal(size=(30, 4))
    values = np.c_[clr + rng.normal(size=clr.shape), np.ones(30)]

    result = correlate(clr, values, "abcde", min_patients=10)

    tested = result.drop_nulls().sort("p")
    scaled = [p * 16 / rank for rank, p in enumerate(tested["p"], 1)]
    hochberg = np.array([min(scaled[i:]) for i in range(16)])
    np.testing.assert_allclose(tested["q_unadjusted"], hochberg)
    harmonic = sum(1 / rank for rank in range(1, 17))
    np.testing.assert_allclose(tested["q"], np.minimum(harmonic * hochberg, 1))
    assert result.filter(feature="e")["q"].to_list() == [None] * 4


def test_a_perfect_correlation_has_a_p_of_zero():
    x = np.arange(12.0)[:, None]

    assert correlate(x, -np.exp(x), ["a"], 10)["rho", "p", "q"].row(0) == (-1, 0, 0)


@pytest.mark.parametrize(
    ("patients", "cause"), [(0, "more than 0"), (9, "more than 9"), (10, "same for all")]
)
def test_no_correlation_at_all_is_explained(patients, cause):
    with pytest.raises(NotEstimableError, match=cause):
        correlate(np.zeros((patients, 1)), np.arange(float(patients))[:, None], ["a"], 10)
