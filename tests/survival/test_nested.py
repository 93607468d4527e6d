import numpy as np
import polars as pl
import pytest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv

from hpc_assets.errors import NotEstimableError
from hpc_assets.study.folds import Folds
from hpc_assets.survival.cox import alpha_grid
from hpc_assets.survival.evaluation import harrell_c
from hpc_assets.survival.nested import choose_and_fit, score_fold

ALPHAS = alpha_grid(0.01, 100, 4)


def cohort(seed, size=60, effect=0.0):
    random = np.random.default_rng(seed)
    candidates = {float(width): random.normal(size=(size, width)) for width in (2, 3, 4, 5, 6, 7)}
    patients = pl.DataFrame(
        {
            "patient_id": [f"p{number:03}" for number in range(size)],
            "fold": (np.arange(size) % 3).astype(str),
            "stage": pl.Series([None] * size, dtype=pl.String),
            "time_days": random.exponential(np.exp(-effect * candidates[4.0][:, 0])),
            "event": random.random(size) < 0.7,
        }
    )
    return patients, candidates


def test_the_choice_is_that_of_a_scikit_survival_loop():
    patients, candidates = cohort(0, effect=1)
    y, fold = (
        Surv.from_arrays(patients["event"], patients["time_days"]),
        patients["fold"].to_numpy(),
    )

    def held_out_c(x, alpha, test):
        x = (x - x[~test].mean(axis=0)) / x[~test].std(axis=0, ddof=1)
        model = CoxPHSurvivalAnalysis(alpha * sum(~test), ties="efron").fit(x[~test], y[~test])
        return concordance_index_censored(
            y["event"][test], y["time"][test], model.predict(x[test])
        )[0]

    scores = {
        (resolution, alpha): np.mean([held_out_c(x, alpha, fold == k) for k in "012"])
        for resolution, x in candidates.items()
        for alpha in ALPHAS
    }
    chosen = choose_and_fit(patients, candidates, ALPHAS)
    assert chosen.resolution == 4
    assert chosen.selection_c_index == pytest.approx(max(scores.values()))
    assert chosen.selection_c_index == pytest.approx(scores[chosen.resolution, chosen.alpha])


def test_on_noise_the_selection_score_is_optimistic_and_the_nested_one_is_not():
    selection, nested = [], []
    for seed in range(20):
        patients, candidates = cohort(seed)
        selection.append(choose_and_fit(patients, candidates, ALPHAS[1:2]).selection_c_index)
        scores = pl.concat(
            score_fold(patients, candidates, k, ALPHAS[1:2], Folds(count=3), seed)[1] for k in "012"
        )
        nested.append(harrell_c(*scores["time_days", "event", "log_hazard", "fold"]))
    assert np.mean(selection) > 0.55
    assert abs(np.mean(nested) - 0.5) < 0.03


def test_too_few_events_or_constant_covariates_are_explained():
    patients, candidates = cohort(0)
    with pytest.raises(NotEstimableError, match="have 4 events"):
        choose_and_fit(patients.with_columns(event=np.arange(60) < 4), candidates, ALPHAS)
    with pytest.raises(NotEstimableError, match="constant"):
        choose_and_fit(patients, {None: np.ones((60, 2))}, ALPHAS)
