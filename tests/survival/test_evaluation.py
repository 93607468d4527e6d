import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sksurv.metrics import concordance_index_censored

from hpc_assets.survival.evaluation import (
    bootstrap_c,
    c_difference,
    harrell_c,
    harrell_c_of_each,
    has_pairs_within_site,
)


@given(seed=st.integers(0, 2**32), patients=st.integers(20, 140), decimals=st.integers(0, 3))
def test_c_matches_scikit_survival_with_tied_times_and_scores(cohort, seed, patients, decimals):
    x, time, event = cohort(patients, 3, seed)
    score = x[:, 0].round(decimals) + 1e-10 * x[:, 1]
    c = harrell_c(time, event, score)

    assert c == pytest.approx(concordance_index_censored(event, time, score)[0], abs=1e-12)
    assert harrell_c(time, event, -score) == pytest.approx(1 - c, abs=1e-12)
    both = harrell_c_of_each(time, event, np.column_stack([score, -score]))
    assert both.tolist() == [c, harrell_c(time, event, -score)]


def test_c_of_each_model_in_a_cohort_too_large_to_compare_directly(cohort):
    x, time, event = cohort(900, 2, seed=0)
    expected = [concordance_index_censored(event, time, score)[0] for score in x.T]

    np.testing.assert_allclose(harrell_c_of_each(time, event, x), expected, rtol=1e-12)


@pytest.mark.parametrize(("score", "expected"), [([2, 1], 1), ([1, 2], 0), ([1, 1], 0.5)])
def test_a_patient_censored_on_the_day_of_a_death_outlives_it(score, expected):
    assert harrell_c([0, 0], [True, False], score) == expected


@pytest.mark.parametrize(
    ("time", "event"),
    [([], []), ([1], [1]), ([1, 2], [0, 0]), ([1, 2], [0, 1]), ([3, 3], [1, 1])],
)
def test_no_comparable_pair_gives_none(time, event):
    score = np.arange(len(time))
    assert harrell_c(time, event, score) is None
    assert np.isnan(harrell_c_of_each(time, event, score[:, None])).tolist() == [True]
    assert bootstrap_c(time, event, score, seed=0, draws=20) is None
    assert c_difference(time, event, score, -score, seed=0, draws=20) is None


def test_refuses_a_missing_score():
    with pytest.raises(ValueError, match="finite score"):
        harrell_c([1, 2], [1, 1], [0, np.nan])
    with pytest.raises(ValueError, match="finite score"):
        harrell_c_of_each([1, 2], [1, 1], [[0], [np.nan]])


def test_the_interval_matches_resampling_through_scikit_survival(cohort):
    x, time, event = cohort(60, 3, seed=0)
    score, random = x[:, 0].round(1), np.random.default_rng(5)
    draws = [random.integers(60, size=60) for _ in range(100)]
    values = [concordance_index_censored(event[at], time[at], score[at])[0] for at in draws]

    interval = bootstrap_c(time, event, score, seed=5, draws=100)

    assert interval == pytest.approx(np.percentile(values, [2.5, 97.5]), abs=1e-12)


def test_draws_that_miss_the_only_death_are_left_out():
    assert bootstrap_c([1, 2, 3], [1, 0, 0], [3, 2, 1], seed=0, draws=50) == (1, 1)


def test_memory_is_not_quadratic(cohort):
    x, time, event = cohort(20_000, 2, seed=0)
    tracemalloc.start()
    try:
        low, high = bootstrap_c(time, event, x[:, 0], seed=0, draws=20)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert low < harrell_c(time, event, x[:, 0]) < high
    assert peak < 20e6  # One byte for each pair would be 400 MB.


def c_of_every_pair(time, event, score, strata):
    outlives = (time[:, None] < time) | ((time[:, None] == time) & ~event)
    comparable = event[:, None] & outlives & (strata[:, None] == strata)
    return (np.sign(score[:, None] - score)[comparable].mean() + 1) / 2


def test_stratified_c_matches_r(trial):
    # concordance(Surv(time, event) ~ x + strata(fold), d, reverse = TRUE)
    c = harrell_c(trial["time"], trial["event"], trial["x"], strata=trial["fold"])
    assert c == pytest.approx(0.5964599667, abs=1e-10)


@given(seed=st.integers(0, 2**32), count=st.integers(1, 8))
def test_stratified_c_pools_the_pairs_and_ignores_each_stratums_scale(cohort, seed, count):
    x, time, event = cohort(60, 2, seed)
    score, strata = x[:, 0].round(1), np.random.default_rng(seed).integers(count, size=60)
    c = harrell_c(time, event, score, strata)

    assert c == pytest.approx(c_of_every_pair(time, event, score, strata), abs=1e-12)
    assert harrell_c(time, event, score * (1 + strata) + 10 * strata, strata) == c


def test_stratified_and_paired_intervals_match_resampling_every_pair(cohort):
    x, time, event = cohort(60, 3, seed=0)
    score, other, strata = x[:, 0].round(1), x[:, 1].round(1), np.arange(60) % 3
    random = np.random.default_rng(5)
    draws = [np.arange(60), *(random.integers(60, size=60) for _ in range(100))]
    first, second = (
        np.array([c_of_every_pair(time[at], event[at], each[at], strata[at]) for at in draws])
        for each in (score, other)
    )
    gaps = first - second

    interval = bootstrap_c(time, event, score, seed=5, draws=100, strata=strata)
    difference = c_difference(time, event, score, other, seed=5, draws=100, strata=strata)

    assert interval == pytest.approx(np.percentile(first[1:], [2.5, 97.5]), abs=1e-12)
    assert difference == pytest.approx([gaps[0], *np.percentile(gaps[1:], [2.5, 97.5])], abs=1e-12)


def test_scores_in_the_same_order_differ_by_nothing_in_every_draw(cohort):
    x, time, event = cohort(40, 2, seed=0)
    assert c_difference(time, event, x[:, 0], 3 * x[:, 0], seed=0, draws=30) == (0, 0, 0)


def test_strata_of_one_patient_have_no_pairs():
    assert harrell_c([1, 2], [1, 1], [2, 1], strata=["a", "b"]) is None


@pytest.mark.parametrize("strata", [["a"], ["a", None], [0, np.nan]])
def test_refuses_a_missing_stratum(strata):
    with pytest.raises(ValueError, match="one group label"):
        harrell_c([1, 2], [1, 1], [2, 1], strata)


def test_only_events_that_a_patient_of_the_same_site_outlives_count_within_site():
    time, event, site = np.arange(20.0), np.ones(20), np.arange(20) // 2
    assert has_pairs_within_site(time, event, site)
    assert not has_pairs_within_site(np.r_[1, time[1:]], event, site)
    assert not has_pairs_within_site(time, np.r_[0, event[1:]], site)
    assert not has_pairs_within_site(time, event, np.r_[99, site[1:]])
