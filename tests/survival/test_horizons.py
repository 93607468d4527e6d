import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sksurv.linear_model.coxph import BreslowEstimator
from sksurv.metrics import cumulative_dynamic_auc
from sksurv.util import Surv

from hpc_assets.errors import NotEstimableError
from hpc_assets.survival.horizons import breslow, calibration, predicted_risk, time_auc

seeds = st.integers(0, 2**32)


def scikit_survival_auc(time, event, score, horizon):
    # Later events weigh nothing, and scikit-survival refuses one on the last day of censoring.
    outcomes = Surv.from_arrays(event & (time <= horizon), time)
    return cumulative_dynamic_auc(outcomes, outcomes, score, [horizon])[1]


@given(seed=seeds, horizon=st.sampled_from([3, 5.5, 9]), decimals=st.integers(0, 3))
def test_the_auc_matches_scikit_survival_with_tied_times_and_scores(
    cohort, seed, horizon, decimals
):
    x, time, event = cohort(120, 3, seed)
    score = x[:, 0].round(decimals) + 1e-10 * x[:, 1]
    auc, _, _ = time_auc(time, event, score, horizon, seed=0, draws=3)
    assert auc == pytest.approx(scikit_survival_auc(time, event, score, horizon), abs=1e-12)


def test_the_interval_matches_resampling_through_scikit_survival(cohort):
    x, time, event = cohort(60, 3, seed=0)
    score, random = x[:, 0].round(1), np.random.default_rng(5)
    draws = [random.integers(60, size=60) for _ in range(120)]
    values = [scikit_survival_auc(time[at], event[at], score[at], 6) for at in draws]

    _, *interval = time_auc(time, event, score, 6, seed=5, draws=120)

    assert interval == pytest.approx(np.percentile(values, [2.5, 97.5]), abs=1e-12)


def test_draws_without_a_case_or_a_control_are_left_out():
    time = np.arange(40)
    assert time_auc(time, (time > 29) & (time < 35), -time, 34, seed=0) == (1, 1, 1)


@pytest.mark.parametrize(
    ("horizon", "message"), [(3, "4 and 16.*later"), (15, "16 and 4.*earlier")]
)
def test_the_auc_needs_patients_on_both_sides_of_the_horizon(horizon, message):
    with pytest.raises(NotEstimableError, match=message):
        time_auc(np.arange(20), [True] * 20, np.arange(20), horizon, seed=0)


@given(seed=seeds)
def test_the_baseline_matches_scikit_survival(cohort, seed):
    x, time, event = cohort(50, 2, seed)
    hazards = breslow(time, event, x[:, 0])
    expected = BreslowEstimator().fit(x[:, 0], event, time).cum_baseline_hazard_

    assert hazards["time_days"].to_list() == sorted({*time[event], time.max()})
    np.testing.assert_allclose(hazards["cumulative_hazard"], expected(hazards["time_days"]))


@pytest.mark.parametrize("shift", [0, -300])
def test_predicted_risk_matches_r(trial, shift):
    # f <- coxph(Surv(time, event) ~ x, d, ties = "breslow", init = 0.2, iter.max = 0)
    # 1 - summary(survfit(f, data.frame(x = c(0, 3, 6))), times = 365)$surv
    hazards = breslow(trial["time"], trial["event"], 0.2 * trial["x"] + shift)
    risk = predicted_risk(hazards, 0.2 * np.array([0, 3, 6]) + shift, 365)
    np.testing.assert_allclose(risk, [0.3344008204, 0.5237086667, 0.7411514406], rtol=1e-9)


def test_risk_is_known_from_day_zero_to_the_last_follow_up_and_no_further():
    hazards = breslow([2, 9], [True, False], [0, 0])

    assert predicted_risk(hazards, [0, 1e4], 1).tolist() == [0, 0]
    for horizon in (2, 9):
        assert predicted_risk(hazards, [0, 1e4], horizon) == pytest.approx([1 - np.exp(-0.5), 1])
    with pytest.raises(NotEstimableError, match="ends on day 9"):
        predicted_risk(hazards, [0], 9.5)
    with pytest.raises(ValueError, match="0 days or more"):
        predicted_risk(hazards, [0], np.nan)


@pytest.mark.parametrize(
    ("event", "log_hazard", "message"),
    [(False, 0, "No training patient"), (True, -1e4, "extreme"), (True, 1e4, "extreme")],
)
def test_says_why_there_is_no_baseline(event, log_hazard, message):
    with pytest.raises(NotEstimableError, match=message):
        breslow([1, 2], [event] * 2, [log_hazard] * 2)


def test_calibration_matches_r(trial):
    # summary(survfit(Surv(time, event) ~ fold, d, conf.type = "log-log"), times = 360)
    table = calibration(trial["time"], trial["event"], trial["fold"].cast(pl.Float64) / 10, 360)
    expected = [
        [1, 48, 20, 0.0, 0.4512569665, 0.3180719946, 0.6096666417],
        [2, 48, 31, 0.1, 0.6790271132, 0.5400139173, 0.8104267108],
        [3, 48, 26, 0.2, 0.6019982433, 0.456214326, 0.7517424781],
        [4, 48, 22, 0.3, 0.512458762, 0.371980528, 0.6702398084],
        [5, 48, 19, 0.4, 0.4172050853, 0.2887000248, 0.5750267361],
    ]
    np.testing.assert_allclose(table, expected, rtol=1e-9)


@given(seed=seeds, patients=st.integers(15, 150), decimals=st.sampled_from([0, 1, 12]))
def test_bins_are_large_enough_and_never_split_a_tie(cohort, seed, patients, decimals):
    _, time, event = cohort(patients, 2, seed)
    predicted = np.random.default_rng(seed).beta(1, 3, patients).round(decimals)
    table = calibration(time, event, predicted, 5)
    sizes, ranked = table["n_patients"].to_numpy(), np.sort(predicted)
    cuts = np.cumsum(sizes)[:-1]

    assert (sizes.sum(), table["n_events"].sum()) == (patients, event[time <= 5].sum())
    assert sizes.min() >= 15
    assert (ranked[cuts - 1] < ranked[cuts]).all()
    np.testing.assert_allclose(table["predicted"], [each.mean() for each in np.split(ranked, cuts)])
    if decimals == 12:
        assert len(table) == min(5, patients // 15)
        assert np.ptp(sizes) <= 1


@pytest.mark.parametrize(
    ("time", "last_event", "observed"),
    [
        pytest.param(9, False, None, id="follow-up ends sooner"),
        pytest.param(9, True, 1, id="no one is left alive"),
        pytest.param(11, True, 0, id="nothing has happened yet"),
    ],
)
def test_observed_risk_at_the_ends_of_a_curve(time, last_event, observed):
    table = calibration([time] * 15, [True] * 14 + [last_event], [0.5] * 15, 10)
    assert table["observed", "low", "high"].rows() == [(observed, None, None)]


def test_calibration_refuses_too_few_patients_and_scores_that_are_not_risks():
    with pytest.raises(NotEstimableError, match="there are 14"):
        calibration([1] * 14, [True] * 14, [0.5] * 14, 1)
    with pytest.raises(ValueError, match="between 0 and 1"):
        calibration([1] * 15, [True] * 15, [1.5] * 15, 1)
