import numpy as np
import pandas as pd
import polars as pl
import pytest
from lifelines import CoxPHFitter
from sksurv.metrics import concordance_index_censored

from hpc_assets.survival.cox import alpha_grid, fit_ridge_cox
from hpc_assets.survival.selection import clearly_better_resolution, ranked_alphas, score_held_out

ALPHAS = alpha_grid(1e-4, 1e4, 7)
SCHEMA = {"fold": pl.String, "alpha": pl.Float64, "c_index": pl.Float64}


def held_out_scores(train, test, alphas=ALPHAS):
    x, time, event = map(np.concatenate, zip(train, test, strict=True))
    folds = ["train"] * len(train[0]) + ["test"] * len(test[0])
    patients = pl.DataFrame({"time_days": time, "event": event, "fold": folds})
    return score_held_out(patients, x, "test", alphas)


def test_scores_match_scikit_survival_on_the_held_out_patients(cohort):
    train, (x, time, event) = cohort(120, 12, seed=0), cohort(50, 12, seed=1)
    expected = [
        concordance_index_censored(event, time, fit_ridge_cox(*train, alpha).log_hazard(x))[0]
        for alpha in ALPHAS
    ]
    assert len(set(expected)) > 2
    np.testing.assert_allclose(held_out_scores(train, (x, time, event))["c_index"], expected)


def test_the_held_out_likelihood_is_lifelines(cohort):
    def frame(x, time, event):
        return pd.DataFrame(x).rename(columns=str).assign(time=time, event=event)

    train, test = cohort(120, 4, seed=0), cohort(50, 4, seed=1)
    fits = (CoxPHFitter(penalizer=alpha).fit(frame(*train), "time", "event") for alpha in (0.1, 3))
    expected = [50 * fit.score(frame(*test), "log_likelihood") for fit in fits]
    found = held_out_scores(train, test, np.array([0.1, 3]))["log_likelihood"]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_scores_are_null_without_deaths_or_without_held_out_patients(cohort):
    x, time, event = usable = cohort(30, 3, seed=0)
    censored, empty = (x, time, np.zeros_like(event)), (x[:0], time[:0], event[:0])
    for train, test in [(usable, censored), (censored, usable), (usable, empty)]:
        scores = held_out_scores(train, test)
        assert scores["c_index", "log_likelihood"].rows() == [(None, None)] * 7


@pytest.mark.parametrize("by", ["c_index", "likelihood"])
@pytest.mark.parametrize(
    ("by_alpha", "expected"),
    [
        pytest.param({1: [0.9, 0.3], 2: [0.6, 0.7]}, (2, 0.65), id="best mean"),
        pytest.param({1: [None, 0.6], 2: [None, 0.7]}, (2, 0.7), id="empty fold"),
        pytest.param({1: [0.9, None], 2: [0.6, 0.6]}, (2, 0.6), id="null"),
        pytest.param({1: [0.9, np.nan], 2: [0.6, 0.6]}, (2, 0.6), id="NaN"),
        pytest.param({1: [0.9], 2: [0.6, 0.6]}, (2, 0.6), id="absent row"),
        pytest.param({0.1: [0.6], 5: [0.6], 99: [0.6]}, (5, 0.6), id="tie"),
        pytest.param({1: [0.3, 0.0], 2: [0.1, 0.2]}, (1, 0.15), id="rounded tie"),
        pytest.param({1: [0.9, None], 2: [None, 0.6]}, None, id="none eligible"),
        pytest.param({1: [None, None]}, None, id="all null"),
        pytest.param({}, None, id="no rows"),
    ],
)
def test_the_best_alpha(by_alpha, expected, by):
    rows = [(str(k), alpha, c) for alpha, folds in by_alpha.items() for k, c in enumerate(folds)]
    for ordered in (rows, rows[::-1]):
        scores = pl.DataFrame(ordered, SCHEMA, orient="row").with_columns(log_likelihood="c_index")
        assert next(ranked_alphas(scores, by).iter_rows(), None) == pytest.approx(expected)


def test_each_rule_goes_by_its_own_score():
    scores = pl.DataFrame(
        {"fold": "0", "alpha": [0.1, 10.0], "c_index": [0.6, 0.7], "log_likelihood": [-5.0, -6.0]}
    )
    assert ranked_alphas(scores, "likelihood").rows() == [(0.1, 0.6), (10, 0.7)]
    assert ranked_alphas(scores, "c_index").rows() == [(10, 0.7), (0.1, 0.6)]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        pytest.param([0.7, 0.68, 0.72], (2, 0.1), id="clear"),
        pytest.param([0.62, 0.62, 0.62], None, id="small"),
        pytest.param([0.9, 0.5, 0.6], None, id="one lucky fold"),
        pytest.param([None, None, None], None, id="not scored"),
    ],
)
def test_only_a_large_and_steady_lead_speaks_against_the_chosen_resolution(other, expected):
    scores = pl.DataFrame(
        {"resolution": [1.0] * 3 + [2.0] * 3, "fold": [*"012012"], "c_index": [0.6] * 3 + other}
    ).with_columns(alpha=1.0)
    assert clearly_better_resolution(scores, 1, "c_index") == pytest.approx(expected)
