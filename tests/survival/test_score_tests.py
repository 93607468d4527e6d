"""The tests of a continuous score, against R's survival 3.5-3 and on null data.

In the R calls, `d` is the fixture `trial` with `site` and `score` as below, `S` is its outcome, and
`z` is the score standardised over all patients, or within each fold.
"""

import numpy as np
import polars as pl
import pytest
from scipy.stats import chi2

from hpc_assets.errors import NotEstimableError
from hpc_assets.survival.score_tests import beats_site, calibration_slope, score_test

Z = 1.959963985
SITE = np.arange(240) % 7


@pytest.fixture(scope="module")
def d(trial):
    return trial.with_columns(score=0.1 * pl.col("x") + 0.5 * (pl.col("risk") == "high"))


def of(d, **options):
    return score_test(*d["time", "event", "score"], **options)


@pytest.mark.parametrize(
    ("strata", "covariates", "expected"),
    [
        # coxph(S ~ z), coxph(S ~ z + strata(site)) and coxph(S ~ z + age + stage)
        (None, [], (240, 165, 1.51552061786, 1.30237631513, 1.76354769084, 28.67616370529)),
        (SITE, [], (240, 165, 1.52767728157, 1.30146433227, 1.79320924805, 27.30316052531)),
        (
            None,
            ["age", "stage"],
            (227, 156, 1.54961336094, 1.33305026245, 1.80135861043, 31.83083612954),
        ),
    ],
)
def test_the_hazard_ratio_and_likelihood_ratio_are_rs(d, strata, covariates, expected):
    found = of(d, strata=strata, covariates=d.select(covariates))
    assert found[:6] == pytest.approx(expected, rel=1e-6)
    assert found.p == pytest.approx(chi2.sf(expected[-1], 1), rel=1e-4)


def test_nested_scores_are_rs_with_strata_for_the_folds_and_twice_the_variance(d):
    """coxph(S ~ z + age + stage + strata(site, fold))"""
    found = of(d, folds=d["fold"], strata=SITE, covariates=d["age", "stage"])
    assert (found.hazard_ratio, found.chi2) == pytest.approx((1.809387418, 28.723153419), rel=1e-6)
    assert np.log(found.high / found.low) == pytest.approx(2 * Z * 0.115494097 * 2**0.5, rel=1e-6)
    assert found.p == pytest.approx(chi2.sf(28.723153419 / 2, 1), rel=1e-4)


def test_a_level_without_events_and_a_repeated_covariate_do_not_stop_the_test(d):
    """R warns that the coefficients of stage may be infinite, and gives these."""
    d = d.with_columns(event=pl.col("event") & (pl.col("stage") != "I"), again=2 * pl.col("age"))
    found = of(d, covariates=d["age", "stage", "again"])
    assert (found.hazard_ratio, found.chi2) == pytest.approx((1.6362036, 32.807015), rel=1e-4)


def test_the_scale_of_a_fold_does_not_matter_and_a_constant_fold_says_nothing(d):
    is_first = pl.col("fold") == "0"

    def with_first_fold(score):
        changed = d.with_columns(score=pl.when(is_first).then(score).otherwise("score"))
        return of(changed, folds=d["fold"])

    assert with_first_fold(pl.col("score") * 1e-7) == pytest.approx(of(d, folds=d["fold"]))
    rest = d.filter(~is_first)
    assert with_first_fold(0.3)[2:] == pytest.approx(of(rest, folds=rest["fold"])[2:])


def test_a_score_that_is_only_the_site_or_a_covariate_is_refused(d):
    outcomes = d["time", "event"]
    with pytest.raises(NotEstimableError, match="does not vary"):
        score_test(*outcomes, SITE * 0.1, strata=SITE)
    with pytest.raises(NotEstimableError, match="does not vary"):
        score_test(*outcomes, d["x"] * 3, covariates=d.select("x"))
    with pytest.raises(NotEstimableError, match="does not vary"):
        calibration_slope(*outcomes, np.zeros(240))


def test_too_few_events_and_a_perfect_ranking_are_refused():
    time = np.arange(20)
    with pytest.raises(NotEstimableError, match="needs 5 events, and its 20 patients have 4"):
        score_test(time, time < 4, time % 3)
    with pytest.raises(NotEstimableError, match="does not converge"):
        score_test(time, time < 12, -time)


def test_the_calibration_slope_is_rs_and_follows_the_scale_of_the_score(d):
    """coxph(S ~ score + strata(fold))"""
    slope, margin = 1.3227140617, Z * 0.2557659223
    found = calibration_slope(*d["time", "event", "score"], strata=d["fold"])
    assert found == pytest.approx((slope, slope - margin, slope + margin))
    shrunk = calibration_slope(*d["time", "event"], d["score"] / 1e5, folds=d["fold"])
    assert (shrunk.slope, shrunk.high) == pytest.approx(
        (1e5 * slope, 1e5 * (slope + margin * 2**0.5))
    )


def test_a_score_that_follows_the_site_and_a_covariate_is_called_only_if_they_are_ignored():
    """Each fold is scored by the other folds' least-squares direction, so they share training."""
    random, n, plain, adjusted = np.random.default_rng(0), 180, [], []
    site, fold = np.arange(n) % 2, np.arange(n) // 60
    for _ in range(200):
        age = random.normal(size=n)
        x = random.normal(size=(n, 20)) + 0.3 * (site + age - 0.5)[:, None]
        time = random.exponential(np.exp(-0.6 * (site + age)))
        event = time < np.median(time)
        evidence = [x[fold != k].T @ (event[fold != k] - 0.5) for k in range(3)]
        score = (x * np.array(evidence)[fold]).sum(axis=1)
        follow_up = (np.minimum(time, np.median(time)), event, score)
        plain.append(score_test(*follow_up, folds=fold).p)
        covariates = pl.DataFrame({"age": age})
        adjusted.append(score_test(*follow_up, folds=fold, strata=site, covariates=covariates).p)
    assert np.mean(np.less(plain, 0.05)) > 0.8
    assert np.mean(np.less(adjusted, 0.05)) <= 0.05


def share_that_beats_the_site(patients, sites, by_site, signal, folds=None):
    """Of 40 synthetic studies, in each of which the score is taken to lead the site."""
    passes = []
    for seed in range(40):
        random = np.random.default_rng(seed)
        site, image = random.integers(sites, size=patients), random.normal(size=patients)
        trait = by_site * random.normal(size=sites)[site]
        death = random.exponential(np.exp(-trait - signal * image))
        end = random.uniform(0, 3, patients)
        outcomes = np.minimum(death, end), death < end
        test = score_test(*outcomes, trait + image, folds=folds, strata=site)
        passes.append(beats_site(test, lead=0.1))
    return np.mean(passes)


def test_a_score_of_a_site_trait_seldom_beats_the_site():
    assert share_that_beats_the_site(200, 20, by_site=1, signal=0) <= 0.075


def test_a_good_score_usually_beats_the_site_in_a_small_study():
    assert share_that_beats_the_site(60, 3, by_site=0, signal=1.15, folds=np.arange(60) % 5) >= 0.75
