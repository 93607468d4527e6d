import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifelines import KaplanMeierFitter

from hpc_assets.errors import NotEstimableError
from hpc_assets.survival.curves import kaplan_meier, log_rank


def test_the_curve_matches_r():
    # survfit(Surv(time, event) ~ 1, conf.type = "log-log")
    curve = kaplan_meier([1, 2, 2, 2, 4, 5, 5, 8], [0, 1, 1, 0, 1, 0, 1, 1])
    expected = {
        "time_days": [1, 2, 4, 5, 8],
        "n_at_risk": [8, 7, 4, 3, 1],
        "n_events": [0, 2, 1, 1, 1],
        "n_censored": [1, 1, 0, 1, 0],
        "survival": [1, 0.7142857143, 0.5357142857, 0.3571428571, 0],
        "low": [None, 0.2581536655, 0.131988177, 0.05197651946, None],
        "high": [None, 0.919797456, 0.824997042, 0.698713032, None],
    }
    assert curve.columns == list(expected)
    for name, values in expected.items():
        assert curve[name].to_list() == pytest.approx(values, abs=1e-9)


@given(seed=st.integers(0, 2**32), patients=st.integers(1, 60))
def test_the_curve_matches_lifelines(cohort, seed, patients):
    _, time, event = cohort(patients, 2, seed)
    curve = kaplan_meier(time, event)
    expected = KaplanMeierFitter().fit(time, event, timeline=np.unique(time))
    has_limits = curve["low"].is_not_null().to_numpy()

    np.testing.assert_allclose(curve["survival"], expected.survival_function_.iloc[:, 0])
    np.testing.assert_allclose(
        curve["low", "high"].drop_nulls().to_numpy(), expected.confidence_interval_[has_limits]
    )
    assert has_limits.tolist() == [0 < each < 1 for each in curve["survival"]]


def test_no_patients_have_no_curve():
    with pytest.raises(NotEstimableError, match="No patient has an outcome"):
        kaplan_meier([], [])


@pytest.mark.parametrize(
    ("group", "expected"),
    [("risk", (15.94029294, 1, 6.537215826e-05)), ("stage", (35.42966437, 3, 9.884310122e-08))],
)
def test_log_rank_matches_r(trial, group, expected):
    # survdiff(Surv(time, event) ~ group, d)
    test = log_rank(trial["time"], trial["event"], trial[group])
    np.testing.assert_allclose(test, expected, rtol=1e-9)


def test_log_rank_matches_r_on_real_patients(deep_stroma, from_r):
    test = log_rank(deep_stroma["time"], deep_stroma["event"], deep_stroma["risk"])
    expected = [from_r("deep_stroma_logrank", f"logrank_{each}")[0] for each in ("chisq", "p")]
    np.testing.assert_allclose([test.chi2, test.p], expected, rtol=1e-9)


def test_a_group_that_is_never_at_risk_has_no_degree_of_freedom():
    # survdiff(Surv(time, event) ~ group)
    test = log_rank([1, 1, 2, 3, 3, 4, 5, 6], [0, 0, 1, 1, 1, 0, 1, 1], list("aabcbcbc"))
    assert test == pytest.approx((1.674418605, 1, 0.1956677425), rel=1e-9)


@pytest.mark.parametrize(
    ("time", "event", "group", "message"),
    [
        ([], [], "", "No patient has an event"),
        ([1, 2], [0, 0], "ab", "No patient has an event"),
        ([1, 2], [1, 1], "aa", "one group"),
        ([1, 2, 3], [0, 1, 1], "abb", "one group"),
        ([1, 2, 2], [0, 1, 1], "aab", "no variance"),
    ],
)
def test_log_rank_says_why_it_has_no_answer(time, event, group, message):
    with pytest.raises(NotEstimableError, match=message):
        log_rank(time, event, list(group))
