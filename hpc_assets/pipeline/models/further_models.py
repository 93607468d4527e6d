"""The survival models beside `hpc`: the clinical and site baselines, and one for each arm."""

from dataclasses import replace

import polars as pl

from hpc_assets.errors import NotEstimableError, Problem
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.inputs.covariates import TRAINING_COVARIATES
from hpc_assets.pipeline.models import model_data as data
from hpc_assets.pipeline.models.cox import (
    CHOSEN_RESOLUTION,
    COX_MODEL,
    SELECTION_C,
    alphas_of,
    chosen_resolution,
)
from hpc_assets.survival.nested import Chosen, choose_and_fit

_COHORT = replace(c.COHORT, description="The cohort that the model was fitted on.")

BASELINE_MODELS = Table(
    "baseline_models",
    "The ridge Cox models `clinical` and `site`, against which the HPCs are judged.",
    (
        _COHORT,
        c.MODEL,
        c.ENDPOINT,
        c.ALPHA.or_null(),
        SELECTION_C,
        replace(c.N_PATIENTS, description="Pinned patients that it was fitted on."),
        c.N_EVENTS,
        replace(c.REASON, description="Why there is no such model, if there is none."),
    ),
    key=("cohort", "model"),
)
BASELINE_TERMS = Table(
    "baseline_terms",
    "Their coefficients. The log hazard is the sum of beta * (value - mean) / sd.",
    (
        _COHORT,
        c.MODEL,
        Column("covariate", "VARCHAR", "The clinical column."),
        Column("level", "VARCHAR", "For a category, the value that counts as 1.", True),
        Column("beta", "DOUBLE", "Log hazard ratio per standard deviation."),
        Column("mean", "DOUBLE", "Mean of the training patients."),
        Column("sd", "DOUBLE", "Their standard deviation, or 1 if it is constant."),
    ),
    key=("cohort", "model", "covariate", "level"),
)
BASELINE_PATIENTS = Table(
    "baseline_patients",
    "The patients that each was fitted on. Their median score divides the risk groups.",
    (_COHORT, c.MODEL, c.PATIENT_ID, c.LOG_HAZARD),
    key=("cohort", "model", "patient_id"),
)
ARM_MODELS = BASELINE_MODELS.again(
    "arm_models", "A ridge Cox model on the same HPCs for each group in `survival.separate_arms`."
)
ARM_TERMS = Table(
    "arm_terms",
    "Their coefficients, as in `cox_model`.",
    (_COHORT, c.MODEL, c.FINAL_FOLD, *COX_MODEL.columns[1:]),
    key=("cohort", "model", "fold", "resolution", "hpc"),
)
ARM_PATIENTS = BASELINE_PATIENTS.again("arm_patients", BASELINE_PATIENTS.description)


@Step(
    group="fit",
    writes=(BASELINE_MODELS, BASELINE_TERMS, BASELINE_PATIENTS),
    models=(BASELINE_TERMS,),
    reads=(*data.DISCOVERY_TABLES, TRAINING_COVARIATES),
    only_fold="all",
    settings=(*data.SEARCH_SETTINGS, "survival.covariates"),
    checks={"baselines_are_whole": "Each baseline has all its covariates and patients."},
)
def baseline_models(work: Work) -> None:
    """Ridge Cox models on clinical covariates, and on the site alone, chosen as `hpc` is."""
    fits = _Fits(work, "baselines_are_whole")
    # Without outcomes, `model_selection` has said why there is no model.
    for model in data.BASELINES if data.discovery_patients(work).height else ():
        baseline = data.baseline(work, model)
        if model == "site" and work.study.folds.by == "site":
            fits.refuse(work.cohort, model, "Each fold holds out whole sites, which it never saw.")
            continue
        if model == "clinical":
            work.report(fits.check, *(Problem(model, note) for note in baseline.notes))
        if not baseline.terms:
            fits.refuse(work.cohort, model, " ".join(baseline.notes) or "It has no covariates.")
            continue
        try:
            chosen = choose_and_fit(baseline.patients, baseline.candidates, alphas_of(work))
        except NotEstimableError as error:
            fits.fail(work.cohort, model, error)
        else:
            names = {"covariate": pl.String, "level": pl.String}
            fits.add(
                model, chosen, pl.DataFrame(list(map(tuple, baseline.terms)), names, orient="row")
            )
    fits.write(BASELINE_MODELS, BASELINE_TERMS, BASELINE_PATIENTS)


@Step(
    group="fit",
    writes=(ARM_MODELS, ARM_TERMS, ARM_PATIENTS),
    models=(ARM_TERMS,),
    reads=(*data.DISCOVERY_TABLES, *data.ARM_TABLES, CHOSEN_RESOLUTION),
    only_fold="all",
    settings=(*data.SEARCH_SETTINGS, "survival.separate_arms"),
    checks={"arms_have_models": "Every group of separate arms has patients and a model."},
)
def arm_models(work: Work) -> None:
    """For each group of arms, a ridge Cox model on the reported HPCs, with its own penalty."""
    fits, resolution = _Fits(work, "arms_have_models"), chosen_resolution(work)
    for model, arms in data.arm_groups(work).items():
        found = set()
        for cohort, patients in data.arm_patients(work, arms):
            found |= set(patients["arm"].str.to_lowercase())
            candidates = data.hpc_candidates(work, patients, "all", [resolution])
            try:
                chosen = choose_and_fit(
                    data.with_folds(work, patients), candidates, alphas_of(work)
                )
            except NotEstimableError as error:
                fits.fail(cohort, model, error)
            else:
                hpcs = pl.DataFrame({"hpc": range(len(chosen.model.beta))})
                fits.add(model, chosen, hpcs.with_columns(resolution=resolution))
        for arm in (arm for arm in arms if arm not in found):
            message = (
                f"No pinned patient of arm '{arm}' has enough tiles and an outcome. Check "
                "survival.separate_arms against `SELECT DISTINCT cohort, arm FROM patients`."
            )
            work.report(fits.check, Problem(model, message))
    fits.write(ARM_MODELS, ARM_TERMS, ARM_PATIENTS)


class _Fits:
    """Gathers a step's models into its three tables."""

    def __init__(self, work: Work, check: str) -> None:
        self._work, self.check = work, check
        self._endpoint = work.study.survival.endpoint
        self._models: list[tuple[object, ...]] = []
        self._terms: list[pl.DataFrame] = []
        self._patients: list[pl.DataFrame] = []

    def add(self, model: str, chosen: Chosen, terms: pl.DataFrame) -> None:
        patients, cox = chosen.training, chosen.model
        labels = {"cohort": pl.lit(cohort := patients["cohort"][0]), "model": pl.lit(model)}
        search = (chosen.alpha, chosen.selection_c_index, patients.height, patients["event"].sum())
        self._models.append((cohort, model, self._endpoint, *search, None))
        self._terms.append(terms.with_columns(beta=cox.beta, mean=cox.mean, sd=cox.sd, **labels))
        self._patients.append(patients.select("patient_id", "log_hazard", **labels))

    def refuse(self, cohort: str, model: str, reason: str) -> None:
        self._models.append((cohort, model, self._endpoint, None, None, 0, 0, reason))

    def fail(self, cohort: str, model: str, error: NotEstimableError) -> None:
        self.refuse(cohort, model, str(error))
        self._work.report(self.check, Problem(f"{model} in {cohort}", f"No model. {error}"))

    def write(self, models: Table, terms: Table, patients: Table) -> None:
        self._work.write(models, models.from_rows(self._models))
        self._work.write_parts(terms, self._terms)
        self._work.write_parts(patients, self._patients)
