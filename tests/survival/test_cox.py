import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter
from sksurv import linear_model

from hpc_assets.survival.cox import RidgeCox, alpha_grid, cox_coefficients, fit_ridge_cox
from hpc_assets.survival.evaluation import harrell_c

TISSUES = ["ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM"]


def outcomes(table):
    return table["days_to_event"].to_numpy(), table["vital_status"].to_numpy()


def lifelines_coefficients(x, time, event, alpha):
    frame = pd.DataFrame(x).rename(columns=str).assign(time=time, event=event)
    options = {"precision": 1e-12, "r_precision": 1e-15}
    return CoxPHFitter(penalizer=alpha).fit(frame, "time", "event", fit_options=options).params_


def test_the_papers_alpha_is_on_the_grid():
    grid = alpha_grid(1e-4, 1e4, 50)
    assert (len(grid), grid[0], grid[-1]) == (50, 1e-4, 1e4)
    assert grid[20] == pytest.approx(0.1842, abs=5e-5)


@pytest.mark.parametrize("theta", [0.1, 1, 10])
def test_ridge_matches_r(kather, from_r, theta):
    # coxph(Surv(days_to_event, vital_status) ~ ridge(ADI, ..., TUM, theta = theta, scale = FALSE))
    x, model = kather[TISSUES].to_numpy(), f"ridge{theta}_efron"
    beta = cox_coefficients(x, *outcomes(kather), theta)
    np.testing.assert_allclose(beta, from_r(model, "coef"), rtol=0, atol=1e-7)
    assert harrell_c(*outcomes(kather), x @ beta) == pytest.approx(from_r(model, "concordance")[0])


@pytest.mark.parametrize("tissue", TISSUES)
def test_one_unpenalised_covariate_matches_r(kather, from_r, tissue):
    # coxph(Surv(days_to_event, vital_status) ~ tissue)
    model = fit_ridge_cox(kather[[tissue]].to_numpy(), *outcomes(kather), alpha=0)
    np.testing.assert_allclose(model.beta / model.sd, from_r(f"uni_{tissue}", "coef"), atol=1e-6)


def test_reproduces_the_published_deep_stroma_hazard_ratio(deep_stroma, from_r):
    table = deep_stroma.with_columns(pl.col("risk") == "high", pl.col("sex") == "male").drop_nulls()

    model = fit_ridge_cox(table[:, :4].to_numpy(), table["time"], table["event"], alpha=0)

    hazard_ratios = np.exp(model.beta / model.sd)
    assert len(table) == 483
    assert round(hazard_ratios[0], 2) == 1.99
    np.testing.assert_allclose(hazard_ratios, from_r("deep_stroma_multi", "hr"), rtol=1e-7)


def test_matches_lifelines_on_real_log_ratios(kather):
    x = np.log(kather[TISSUES].to_numpy())
    x -= x.mean(axis=1, keepdims=True)
    model = fit_ridge_cox(x, *outcomes(kather), alpha=0.1842)
    expected = lifelines_coefficients(x, *outcomes(kather), 0.1842)
    np.testing.assert_allclose(model.beta / model.sd, expected, rtol=0, atol=1e-7)


def test_matches_lifelines_with_heavy_ties_and_deaths_at_time_zero(cohort):
    x, time, event = cohort(80, 5, seed=0)
    assert event[time == 0].any()
    model = fit_ridge_cox(x, time, event, alpha=0.1842)
    expected = lifelines_coefficients(x, time, event, 0.1842)
    np.testing.assert_allclose(model.beta / model.sd, expected, rtol=0, atol=1e-7)


@given(seed=st.integers(0, 2**32), alpha=st.sampled_from([1e-4, 0.1842, 1e4]))
def test_units_row_order_and_constant_columns_leave_the_fit_alone(cohort, seed, alpha):
    x, time, event = cohort(60, 4, seed)
    order = np.random.default_rng(seed).permutation(60)
    changed = np.column_stack([x * [1, 1e-3, 1e3, 7] + 5, np.full(60, 0.1)])

    model = fit_ridge_cox(x, time, event, alpha)
    other = fit_ridge_cox(changed[order], time[order] / 365.25, event[order], alpha)

    assert model.converged
    assert (other.beta[-1], other.sd[-1]) == (0, 1)
    np.testing.assert_allclose(other.log_hazard(changed), model.log_hazard(x), atol=1e-5)


@given(seed=st.integers(0, 2**32), covariates=st.integers(1, 70))
def test_a_score_is_the_same_to_the_bit_whatever_the_other_rows(seed, covariates):
    random = np.random.default_rng(seed)
    model = RidgeCox(*random.uniform(0.1, 2, (3, covariates)), converged=True)
    x = random.normal(size=(33, covariates))
    alone = [model.log_hazard(row[None]).item() for row in x]

    assert model.log_hazard(x).tolist() == alone
    assert model.log_hazard(np.asfortranarray(x)).tolist() == alone
    np.testing.assert_allclose(alone, (x - model.mean) / model.sd @ model.beta, atol=1e-12)


@pytest.mark.parametrize(
    ("x", "event", "alpha"),
    [
        pytest.param(np.eye(4), [False] * 4, 1, id="no deaths"),
        pytest.param(np.ones((1, 2)), [True], 1, id="one patient"),
        pytest.param(np.ones((0, 2)), [], 1, id="no patients"),
        pytest.param(np.array([[1, 1], [3, 3], [2, 2], [0, 0]]), [True] * 4, 0, id="singular"),
        pytest.param(np.arange(30)[:, None], [True] * 30, 0, id="separated"),
    ],
)
def test_a_hopeless_fit_is_reported_without_a_warning(x, event, alpha):
    model = fit_ridge_cox(x, np.arange(len(x)), event, alpha)
    assert not model.converged
    assert not model.beta.any()


def test_running_out_of_iterations_is_reported_without_a_warning(cohort, monkeypatch):
    real = linear_model.CoxPHSurvivalAnalysis
    monkeypatch.setattr(linear_model, "CoxPHSurvivalAnalysis", lambda **kw: real(n_iter=1, **kw))
    assert not fit_ridge_cox(*cohort(40, 3, seed=0), alpha=0.1).converged


def test_only_constant_columns_give_the_null_model():
    model = fit_ridge_cox(np.full((3, 2), 0.1), [1, 2, 3], [True] * 3, alpha=1)
    assert model.converged
    assert model.log_hazard([[5, 6]]) == 0


@pytest.mark.parametrize(
    ("x", "time", "event", "alpha", "message"),
    [
        ([[0], [np.nan]], [1, 2], [1, 1], 1, "finite"),
        ([[0], [1]], [1, -2], [1, 1], 1, "time of 0 or more"),
        ([[0], [1]], [1, 2], [1, None], 1, "true or false"),
        ([[0], [1]], [1], [1], 1, "each of 2 patients"),
        ([[0], [1]], [1, 2], [1, 1], -1, "penalty"),
    ],
)
def test_bad_input_is_an_error_and_not_a_failed_fit(x, time, event, alpha, message):
    with pytest.raises(ValueError, match=message):
        fit_ridge_cox(x, time, event, alpha)
