"""Values pinned from R are those of survival 3.5-3."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from scipy.optimize import linprog

from hpc_assets.errors import NotEstimableError
from hpc_assets.survival.cox_table import cox_table

ESTIMATES = ["hazard_ratio", "low", "high", "p"]
ROW = pl.int_range(pl.len())


def fit(patients, *columns, **named):
    covariates = patients.select(*columns, **named)
    return cox_table(covariates, patients["time"], patients["event"], {"risk": "LOW"})


def where(condition, value, other=None):
    return pl.when(condition).then(pl.lit(value)).otherwise(pl.lit(other))


def test_matches_r(trial):
    # f <- coxph(Surv(time, event) ~ risk + stage + age, d); summary(f); cox.zph(f)
    table = fit(trial, "risk", "stage", "age")

    assert table.terms.drop(ESTIMATES).rows() == [
        ("risk", "high", "low", 110, 86),
        ("stage", "II", "I", 56, 39),
        ("stage", "III", "I", 50, 35),
        ("stage", "IV", "I", 61, 53),
        ("age", None, None, 227, 156),
    ]
    terms = [
        [1.952134638, 1.41666722, 2.689996344, 4.32855307e-05],
        [1.699553543, 1.034499948, 2.792153109, 0.03627136648],
        [2.113329281, 1.276245552, 3.499452472, 0.003638747872],
        [3.413525645, 2.135115374, 5.45739002, 2.923345436e-07],
        [1.025444034, 1.008769278, 1.042394421, 0.002666734395],
    ]
    tests = [
        [3.914381689, 1, 0.04787462313],
        [6.344572324, 3, 0.0959979052],
        [1.071096171, 1, 0.3006979779],
        [9.609594982, 5, 0.08708382885],
    ]
    np.testing.assert_allclose(table.terms[ESTIMATES], terms, rtol=1e-7)
    np.testing.assert_allclose(table.proportional_hazards["chi2", "df", "p"], tests, rtol=1e-7)
    assert table.proportional_hazards["covariate"].to_list() == ["risk", "stage", "age", None]
    assert (table.n_patients, table.n_events) == (227, 156)
    assert table.notes == ["Left out for a missing covariate: 13 of 240 patients."]


def test_a_stage_without_events_makes_stage_linear_as_in_r(trial):
    # d$event[d$stage == "I"] <- 0
    # f <- coxph(Surv(time, event) ~ risk + as.integer(factor(stage)) + age, d)
    patients = trial.with_columns(pl.col("event") & (pl.col("stage") != "I"))
    table = fit(patients, "risk", "stage", "age")

    expected = [2.093219231, 1.757937323, 2.49244765, 1.094280738e-16]
    assert table.terms.row(1)[:5] == ("stage", None, None, 227, 127)
    np.testing.assert_allclose(table.terms.row(1)[5:], expected, rtol=1e-7)
    np.testing.assert_allclose(table.proportional_hazards["chi2"][-1], 5.460292027, rtol=1e-7)
    assert "one linear term" in table.notes[0]
    assert "stage I has an event" in table.notes[0]


def test_reproduces_kathers_table(deep_stroma, from_r):
    table = fit(deep_stroma, "risk", "stage", "sex", "decades")

    assert [round(each, 3) for each in table.terms.row(0)[5:8]] == [1.985, 1.265, 3.115]
    assert (table.n_patients, table.n_events) == (483, 99)
    for ours, theirs in zip(ESTIMATES, ["hr", "hr_lo95", "hr_hi95", "wald_p"], strict=True):
        expected = from_r("deep_stroma_multi", theirs)
        np.testing.assert_allclose(table.terms[ours], expected, rtol=1e-7)


def test_the_reference_is_otherwise_the_first_level_present(trial):
    later = trial.filter(pl.col("stage") != "I")
    table = cox_table(later["risk", "stage"], later["time"], later["event"], {"stage": "I"})

    assert table.terms["reference"].to_list() == ["high", "II", "II"]
    assert table.notes == ["The reference for stage is II, because no complete case has I."]


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (pl.lit("a"), "it is constant"),
        (where(pl.col("age").is_null(), 1.0, 2.0), "constant among the complete cases"),
        (pl.when(ROW < 100).then("x"), "only 100 of 240"),
        (ROW.cast(pl.String), "identifier"),
        (pl.when(ROW > 20).then(2 * pl.col("age") + (pl.col("risk") == "low")), "collinear"),
        (pl.when(ROW > 20).then(where(~pl.col("event") & (ROW < 60), "b", "a")), "extra b has an"),
    ],
)
def test_a_covariate_that_is_left_out_leaves_no_trace_but_a_note(trial, extra, reason):
    table, without = fit(trial, "risk", "age", extra=extra), fit(trial, "risk", "age")

    assert_frame_equal(table.terms, without.terms, check_exact=True)
    assert table.notes[0].startswith("extra is left out")
    assert reason in table.notes[0]
    assert table.notes[1:] == without.notes


def test_stage_is_left_out_if_even_its_trend_is_infinite(trial):
    patients = trial.with_columns(pl.col("event") & (pl.col("stage") == "IV"))
    table = fit(patients, "risk", "stage")
    assert table.terms["covariate"].to_list() == ["risk"]
    assert table.notes[0].startswith("stage is left out")


def test_variation_among_those_censored_before_any_event_does_not_count(trial):
    patients = trial.with_columns(pl.col("event") & (pl.col("time") > 0))
    table = fit(patients, "risk", extra=pl.col("x") * (pl.col("time") == 0))
    assert "constant among the patients at risk" in table.notes[0]


def test_the_first_column_is_judged_after_the_others_have_given_their_patients_back(trial):
    patients = trial.with_columns(pl.col("event") & ((pl.col("risk") == "low") | (ROW < 40)))
    table = fit(patients, "risk", extra=pl.when(ROW >= 40).then("risk"))
    assert (table.terms["covariate"].to_list(), table.n_patients) == (["risk"], 240)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"event": ROW < 4}, "the 240 patients have 4"),
        ({"event": ROW < 9, "x": pl.when(ROW > 5).then("x")}, "every covariate known have 3"),
        ({"risk": pl.lit("low")}, "risk cannot be estimated, because it is constant"),
        ({"risk": pl.when(ROW < 9).then("risk")}, "only 9 of 240"),
        ({"event": pl.col("event") & (pl.col("risk") == "high")}, "risk low has an event"),
        ({"x": -pl.col("time")}, "monotone"),
        ({"x": pl.col("event").cast(pl.Float64)}, "monotone"),
        ({"time": pl.col("time") + 9000 * (pl.col("risk") == "low")}, "monotone"),
    ],
)
def test_says_why_there_is_no_model(trial, change, message):
    with pytest.raises(NotEstimableError, match=message):
        fit(trial.with_columns(**change), "risk", "x")


def test_few_events_per_term_are_noted_and_fewer_events_than_terms_refused(cohort):
    x, time, _ = cohort(60, 8, seed=0)
    covariates, event = pl.DataFrame(x), np.arange(60) < 6

    assert (
        "under 10 events per term (6 for 1)" in cox_table(covariates[:, :1], time, event).notes[0]
    )
    with pytest.raises(NotEstimableError, match="7 terms and only 6 events"):
        cox_table(covariates[:, :7], time, event)


def test_a_ratio_that_overflows_is_null_and_its_p_is_kept(trial):
    table, usual = fit(trial, pl.col("x") / 1e6), fit(trial, "x")
    assert table.terms[ESTIMATES].row(0) == pytest.approx((None, None, None, usual.terms["p"][0]))
    assert "Check its units" in table.notes[0]


def test_events_on_one_day_cannot_show_a_trend(trial):
    table = fit(trial.with_columns(time=1.0), "risk")
    assert table.proportional_hazards.rows() == [("risk", None, 1, None), (None, None, 1, None)]
    assert "too few distinct times" in table.notes[0]


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32), unit=st.sampled_from([1e-2, 1e6]))
def test_row_order_units_and_letter_case_change_no_test(trial, seed, unit):
    changed = trial.sample(fraction=1, shuffle=True, seed=seed).with_columns(
        pl.col("age") * unit + 1000,
        pl.col("time") / 365.25,
        risk=pl.when(ROW < 99).then("risk").otherwise(pl.col("risk").str.to_uppercase()),
    )
    table, other = (fit(each, "risk", "age") for each in (trial, changed))

    np.testing.assert_allclose(other.terms["p"], table.terms["p"], rtol=1e-6)
    assert_frame_equal(other.proportional_hazards, table.proportional_hazards)


def is_monotone(x, time, event):
    """Whether some direction ranks no one at risk above a death, and someone below."""
    gaps = (x[:, None] - x)[event[:, None] & (time[:, None] <= time)]
    return -linprog(-gaps.sum(axis=0), -gaps, np.zeros(len(gaps)), bounds=(-1, 1)).fun > 1e-6


def test_refuses_exactly_the_models_that_a_linear_programme_finds_monotone():
    random, outcomes = np.random.default_rng(0), []
    for _ in range(80):
        x = np.column_stack([random.normal(size=(12, 2)), random.permutation(12) < 4])
        time = np.argsort(np.argsort(random.exponential(np.exp(-x @ [2, 1, 2])))) // 1.2
        event = random.permutation(12) < 7
        try:
            cox_table(pl.DataFrame(x), time, event)
            is_refused = False
        except NotEstimableError:
            is_refused = True
        outcomes.append((is_refused, is_monotone(x, time, event)))
    assert set(outcomes) == {(True, True), (False, False)}
