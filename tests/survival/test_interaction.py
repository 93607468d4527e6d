import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpc_assets.errors import NotEstimableError
from hpc_assets.survival.interaction import interaction

TREATED = pl.col("is_treated")


def fit(patients, **change):
    return interaction(*patients.with_columns(**change)["x", "is_treated", "time", "event"])


def test_matches_r(trial):
    # f <- coxph(Surv(time, event) ~ scale(x) * is_treated, d); confint(f)
    # anova(coxph(Surv(time, event) ~ scale(x) + is_treated, d), f)
    expected = [1.561074909, 1.196458183, 1.304746736, 0.9416914201, 1.807772705, 0.1108494136]
    np.testing.assert_allclose(fit(trial), expected, rtol=1e-8)


@given(seed=st.integers(0, 2**32), unit=st.sampled_from([1e-6, 1, 1e6]))
def test_swapping_the_arms_inverts_the_ratio_in_any_units(cohort, seed, unit):
    x, time, event = cohort(90, 3, seed)
    is_treated = np.arange(90) < 40
    treated, reference, ratio, low, high, p = interaction(x[:, 0], is_treated, time, event)
    swapped = interaction((x[:, 0] + 5) * unit, ~is_treated, time, event)

    assert swapped == pytest.approx((reference, treated, 1 / ratio, 1 / high, 1 / low, p))


def test_holds_its_level_when_both_main_effects_are_real():
    random, results = np.random.default_rng(0), []
    for _ in range(600):
        x, is_treated = random.normal(size=200), random.random(200) < 0.5
        death = random.exponential(np.exp(0.5 * is_treated - 0.5 * x))
        censoring = random.uniform(0, 2, 200)
        results.append(interaction(x, is_treated, np.minimum(death, censoring), death < censoring))

    # Three standard errors either side of 5%.
    assert 0.023 < np.mean([each.p < 0.05 for each in results]) < 0.077
    assert 0.023 < np.mean([not each.low < 1 < each.high for each in results]) < 0.077


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"event": ~TREATED | (TREATED.cum_sum() <= 4)}, "treated arm has 4"),
        ({"is_treated": True}, "reference arm 0"),
        ({"x": 0.1}, "constant"),
        ({"x": pl.col("x") * TREATED}, "constant"),
        ({"x": pl.col("x") * ~TREATED}, "constant"),
        ({"x": pl.when(TREATED).then("event").otherwise("x")}, "monotone"),
        ({"time": pl.col("time") + 9000 * TREATED}, "monotone"),
    ],
)
def test_says_why_there_is_no_answer(trial, change, message):
    with pytest.raises(NotEstimableError, match=message):
        fit(trial, **change)


def test_refuses_a_missing_arm(trial):
    with pytest.raises(ValueError, match="needs an arm"):
        fit(trial, is_treated=TREATED.shift(1))
