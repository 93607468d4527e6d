"""Statistics within strata, against R's survival 3.5-3 on the fixture `trial`, and by counting."""

from itertools import permutations

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sksurv.metrics import cumulative_dynamic_auc
from sksurv.util import Surv

from hpc_assets.errors import NotEstimableError
from hpc_assets.survival.cox_table import cox_table
from hpc_assets.survival.curves import log_rank
from hpc_assets.survival.evaluation import c_difference_to_site, harrell_c
from hpc_assets.survival.horizons import brier_score, time_auc

SITE = np.arange(240) % 7


@pytest.fixture(scope="module")
def d(trial):
    return trial.with_columns(score=0.1 * pl.col("x") + 0.5 * (pl.col("risk") == "high"))


def test_the_c_index_within_site_is_rs(d):
    """concordance(S ~ round(score, 8) + strata(site), reverse = TRUE)"""
    assert harrell_c(*d["time", "event", "score"], SITE) == pytest.approx(0.6471571906)


@pytest.mark.parametrize(
    ("group", "expected"), [("risk", (17.3930216, 1)), ("stage", (35.2383473, 3))]
)
def test_the_stratified_log_rank_test_is_rs(d, group, expected):
    """survdiff(S ~ group + strata(site))"""
    assert log_rank(*d["time", "event", group], SITE)[:2] == pytest.approx(expected)


def test_groups_that_are_the_strata_cannot_be_compared(d):
    with pytest.raises(NotEstimableError, match="all in one group"):
        log_rank(*d["time", "event", "risk"], d["risk"])
    with pytest.raises(NotEstimableError, match="constant among the patients at risk"):
        cox_table(d.select("risk"), *d["time", "event"], strata=d["risk"])


def test_the_stratified_cox_table_is_rs(d):
    """coxph(S ~ risk + age + strata(is_treated)), and its cox.zph"""
    table = cox_table(d["risk", "age"], *d["time", "event"], {"risk": "low"}, d["is_treated"])
    expected = [[1.860732864, 1.352321059, 2.560284606], [1.029556122, 1.012815562, 1.046573383]]
    np.testing.assert_allclose(table.terms["hazard_ratio", "low", "high"], expected, rtol=1e-7)
    drift = [5.6138368299, 0.5840987365, 5.8396177085]
    np.testing.assert_allclose(table.proportional_hazards["chi2"], drift, rtol=1e-6)


def test_the_brier_score_has_rs_weights_and_its_null_model_is_kaplan_meier(d):
    """weighted.mean((y - risk)^2, rttright(S ~ 1, times = 600.5)), and the same in each arm"""
    given = (*d["time", "event"], expit(d["score"].to_numpy() - 1), 600)
    assert brier_score(*given) == pytest.approx((0.2780753217, 0.2283758705))
    assert brier_score(*given, d["is_treated"]).brier == pytest.approx(0.2783942967)
    with pytest.raises(NotEstimableError, match="Choose an earlier horizon"):
        brier_score(*given[:3], 5000)


def test_an_auc_within_arms_ignores_a_shift_between_them():
    random, arm = np.random.default_rng(0), np.arange(200) % 2
    score = random.normal(size=200)
    time, event = random.exponential(np.exp(-score - 2 * arm)), random.random(200) < 0.8
    found, low, high = time_auc(time, event, score + 5 * arm, 0.3, 0, 50, arm)
    own, pairs = [], []
    for at in (arm == 0, arm == 1):
        outcomes = Surv.from_arrays(event[at], time[at])
        own.append(cumulative_dynamic_auc(outcomes, outcomes, score[at], [0.3])[1])
        pairs.append(brier_score(time[at], event[at], np.zeros(100), 0.3).null_brier)
    # With arms of one size, an arm's weighted pairs are in proportion to risk * (1 - risk).
    assert found == pytest.approx(np.average(own, weights=pairs))
    assert low < found < high < time_auc(time, event, score + 5 * arm, 0.3, 0, 50)[2]


def test_the_site_yardstick_leaves_out_each_pair_and_ties_those_of_one_site(d):
    time, event, score = (each.to_numpy() for each in d.head(60)["time", "event", "score"])
    site, right = d["stage"].head(60).to_numpy(), []
    expected = [sum(1 / (time >= t).sum() for t in time[event] if t <= own) for own in time]

    def risk(patient):
        rest = (site == site[patient]) & (np.arange(60) != patient)
        return (event[rest].sum() + 5) / (np.sum(expected, where=rest) + 5)

    risks = [risk(patient) for patient in range(60)]
    for i, j in permutations(range(60), 2):
        if event[i] and (time[i], False) < (time[j], not event[j]):
            right.append(0.5 if site[i] == site[j] else float(risks[i] > risks[j]))
    difference, low, high = c_difference_to_site(time, event, score, site, seed=0, draws=50)
    assert difference == pytest.approx(harrell_c(time, event, score) - np.mean(right))
    assert low < difference < high
    assert np.mean(right) > 0.5


def yardstick_errors(effect):
    """In 60 studies, the yardstick less the C-index of the sites' true effects."""
    random, site = np.random.default_rng(0), np.arange(200) % 8
    for _ in range(60):
        truth = effect * random.normal(size=8)[site]
        time, event = random.exponential(np.exp(-truth)), random.random(200) < 0.7
        yield -c_difference_to_site(time, event, truth, site, seed=0, draws=1)[0]


def test_the_yardstick_is_close_to_the_c_index_of_the_true_site_effects():
    assert abs(np.mean([*yardstick_errors(0.8)])) < 0.015


def test_sites_without_an_effect_often_score_chance_and_never_less():
    """Site effects estimated without leaving the pair out would nearly always score above it."""
    errors = np.array([*yardstick_errors(0)])
    assert errors.min() == 0
    assert np.mean(errors == 0) > 0.25
