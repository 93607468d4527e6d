import numpy as np
import polars as pl
import pytest
from sksurv.metrics import concordance_index_censored

from hpc_assets.survival.cox import alpha_grid, fit_ridge_cox
from hpc_assets.survival.selection import choose, score_alphas

ALPHAS = alpha_grid(1e-4, 1e4, 7)
SCHEMA = {"fold": pl.String, "resolution": pl.Float64, "alpha": pl.Float64, "c_index": pl.Float64}


def test_scores_match_scikit_survival_on_the_held_out_patients(cohort):
    train, (x, time, event) = cohort(120, 12, seed=0), cohort(50, 12, seed=1)
    expected = [
        concordance_index_censored(event, time, fit_ridge_cox(*train, alpha).log_hazard(x))[0]
        for alpha in ALPHAS
    ]
    assert len(set(expected)) > 2
    np.testing.assert_allclose(score_alphas(*train, x, time, event, ALPHAS), expected)


def test_scores_are_nan_without_deaths_or_without_held_out_patients(cohort):
    x, time, event = usable = cohort(30, 3, seed=0)
    censored, empty = (x, time, np.zeros_like(event)), (x[:0], time[:0], event[:0])
    for train, test in [(usable, censored), (censored, usable), (usable, empty)]:
        np.testing.assert_array_equal(score_alphas(*train, *test, ALPHAS), [np.nan] * 7)


@pytest.mark.parametrize(
    ("by_candidate", "expected"),
    [
        pytest.param({(1, 1): [0.9, 0.3], (2, 1): [0.6, 0.7]}, (2, 1, 0.65), id="best mean"),
        pytest.param({(1, 1): [None, 0.6], (2, 1): [None, 0.7]}, (2, 1, 0.7), id="empty fold"),
        pytest.param({(1, 1): [0.9, None], (2, 1): [0.6, 0.6]}, (2, 1, 0.6), id="null"),
        pytest.param({(1, 1): [0.9, np.nan], (2, 1): [0.6, 0.6]}, (2, 1, 0.6), id="NaN"),
        pytest.param({(1, 1): [0.9], (2, 1): [0.6, 0.6]}, (2, 1, 0.6), id="absent row"),
        pytest.param(
            {(2, 1): [0.6], (1, 0.1): [0.6], (1, 5): [0.6], (1, 99): [0.6]}, (1, 5, 0.6), id="tie"
        ),
        pytest.param({(1, 1): [0.3, 0.0], (2, 1): [0.1, 0.2]}, (1, 1, 0.15), id="rounded tie"),
        pytest.param({(1, 1): [0.9, None], (2, 1): [None, 0.6]}, None, id="none eligible"),
        pytest.param({(1, 1): [None, None]}, None, id="all null"),
        pytest.param({}, None, id="no rows"),
    ],
)
def test_choose(by_candidate, expected):
    rows = [
        (str(fold), *candidate, c)
        for candidate, by_fold in by_candidate.items()
        for fold, c in enumerate(by_fold)
    ]
    for ordered in (rows, rows[::-1]):
        assert choose(pl.DataFrame(ordered, SCHEMA, orient="row")) == pytest.approx(expected)
