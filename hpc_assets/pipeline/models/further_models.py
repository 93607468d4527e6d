"""The survival models beside `hpc`: `clinical`, `site`, `combined`, and one for each arm."""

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
    chosen_resolution,
    search_of,
)
from hpc_assets.survival.nested import choose_and_fit

_COHORT = replace(c.COHORT, description="The cohort that the model was fitted on.")

BASELINE_MODELS = Table(
    "baseline_models",
    "The ridge Cox models `clinical` and `site`, against which the HPCs are judged, and "
    "`combined`, which adds the HPCs to `clinical`. The `alpha` of `combined` penalises its HPCs, "
    "and its clinical terms keep the `alpha` of `clinical`.",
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
    "The coefficients of `clinical`, `site` and `combined`. A log hazard is the sum of "
    "beta * (value - mean) / sd.",
    (
        _COHORT,
        c.MODEL,
        Column("covariate", "VARCHAR", "The clinical column, or `hpc` for an HPC's CLR."),
        Column("level", "VARCHAR", "For a category, the value that counts as 1.", True),
        Column("beta", "DOUBLE", "Log hazard ratio per standard deviation."),
        Column("mean", "DOUBLE", "Mean of the training patients."),
        Column("sd", "DOUBLE", "Their standard deviation, or 1 if it is constant."),
        replace(c.RESOLUTION, description="The HPC's resolution; null for other terms.").later(),
        replace(c.HPC, description="The reported HPC; null for other terms.").later(),
    ),
    key=("cohort", "model", "covariate", "level", "hpc"),
)
BASELINE_PATIENTS = Table(
    "baseline_patients",
    "The patients that each model was fitted on. Their median score divides the risk groups.",
    (_COHORT, c.MODEL, c.PATIENT_ID, c.LOG_HAZARD),
    key=("cohort", "model", "patient_id"),
)
ARM_MODELS = BASELINE_MODELS.again(
    "arm_models", "A ridge Cox model on the same HPCs for each group in `survival.separate_arms`."
)
ARM_TERMS = Table(
    "arm_terms",
    "The coefficients of each arm's model, as in `cox_model`.",
    (_COHORT, c.MODEL, c.FINAL_FOLD, *COX_MODEL.columns[1:]),
    key=("cohort", "model", "fold", "resolution", "hpc"),
)
ARM_PATIENTS = BASELINE_PATIENTS.again("arm_patients", BASELINE_PATIENTS.description)


@Step(
    group="fit",
    writes=(BASELINE_MODELS, BASELINE_TERMS, BASELINE_PATIENTS),
    models=(BASELINE_TERMS,),
    reads=(*data.DISCOVERY_TABLES, TRAINING_COVARIATES, CHOSEN_RESOLUTION),
    only_fold="all",
    settings=(*data.SEARCH_SETTINGS, "survival.covariates"),
    checks={"baselines_are_whole": "Each baseline has all its covariates and patients."},
    version=2,
    kept_versions=(1,),
)
def baseline_models(work: Work) -> None:
    """Ridge Cox models on the site, and on clinical covariates with and without the HPCs."""
    fits = _Fits(work, "baselines_are_whole", BASELINE_MODELS, BASELINE_TERMS, BASELINE_PATIENTS)
    # Without outcomes, `model_selection` has said why there is no model.
    for model in (*data.BASELINES, "combined") if data.discovery_patients(work).height else ():
        design = data.baseline(work, model)
        if model == "clinical":
            work.report(fits.check, *(Problem(model, note) for note in design.notes))
        if model == "site" and work.study.folds.by == "site":
            fits.refuse(work.cohort, model, "Each fold holds out whole sites, which it never saw.")
        elif model == "combined" and not fits.has("clinical"):
            fits.refuse(work.cohort, model, "There is no clinical model to add the HPCs to.")
        elif model == "combined" and _hpc_count(work) < 2:
            fits.refuse(work.cohort, model, "With one HPC, every patient has the same composition.")
        elif not design.terms:
            fits.refuse(work.cohort, model, " ".join(design.notes) or "It has no covariates.")
        else:
            fits.fit(model, design)
    fits.write()


@Step(
    group="fit",
    writes=(ARM_MODELS, ARM_TERMS, ARM_PATIENTS),
    models=(ARM_TERMS,),
    reads=(*data.DISCOVERY_TABLES, *data.ARM_TABLES, CHOSEN_RESOLUTION),
    only_fold="all",
    settings=(*data.SEARCH_SETTINGS, "survival.separate_arms"),
    checks={"arms_have_models": "Every group of separate arms has patients and a model."},
    version=2,
    kept_versions=(1,),
)
def arm_models(work: Work) -> None:
    """For each group of arms, a ridge Cox model on the reported HPCs, with its own penalty."""
    fits = _Fits(work, "arms_have_models", ARM_MODELS, ARM_TERMS, ARM_PATIENTS)
    for model, arms in data.arm_groups(work).items():
        found = set()
        for _, patients in data.arm_patients(work, arms):
            found |= set(patients["arm"].str.to_lowercase())
            fits.fit(model, data.hpc_design(patients))
        for arm in (arm for arm in arms if arm not in found):
            message = (
                f"No pinned patient of arm '{arm}' has enough tiles and an outcome. Check "
                "survival.separate_arms against `SELECT DISTINCT cohort, arm FROM patients`."
            )
            work.report(fits.check, Problem(model, message))
    fits.write()


def _hpc_count(work: Work) -> int:
    compositions = data.pinned_compositions(work, work.cohort)
    return compositions.filter(resolution=chosen_resolution(work))["hpc"].n_unique()


class _Fits:
    """Fits a step's models, and gathers them into its three tables."""

    def __init__(
        self, work: Work, check: str, models: Table, terms: Table, patients: Table
    ) -> None:
        self._work, self.check, self._fitted = work, check, set[str]()
        self._parts: dict[Table, list[pl.DataFrame]] = {models: [], terms: [], patients: []}

    def has(self, model: str) -> bool:
        return model in self._fitted

    def fit(self, model: str, design: data.Design) -> None:
        work, resolution = self._work, chosen_resolution(self._work)
        try:
            x = design.matrix(work, "all", resolution)
            patients = data.with_folds(work, design.patients)
            chosen = choose_and_fit(patients, x, search_of(work), design.n_clinical)
        except NotEstimableError as error:
            self.refuse(design.cohort, model, str(error))
            work.report(self.check, Problem(f"{model} in {design.cohort}", f"No model. {error}"))
            return
        names = [term._asdict() for term in design.terms] + [
            {"covariate": "hpc", "resolution": resolution, "hpc": hpc}
            for hpc in range(x.shape[1] - len(design.terms))
        ]
        cox, patients = chosen.model, chosen.training
        terms = pl.DataFrame(names, infer_schema_length=None).with_columns(
            beta=cox.beta, mean=cox.mean, sd=cox.sd
        )
        row = {
            "alpha": chosen.alpha,
            "selection_c_index": chosen.selection_c_index,
            "n_patients": patients.height,
            "n_events": patients["event"].sum(),
        }
        self._add(design.cohort, model, pl.DataFrame([row]), terms, patients)
        self._fitted.add(model)

    def refuse(self, cohort: str, model: str, reason: str) -> None:
        self._add(cohort, model, pl.DataFrame([{"n_patients": 0, "n_events": 0, "reason": reason}]))

    def write(self) -> None:
        for table, parts in self._parts.items():
            self._work.write_parts(table, parts)

    def _add(self, cohort: str, model: str, *frames: pl.DataFrame) -> None:
        labels = {"cohort": cohort, "model": model, "endpoint": self._work.study.survival.endpoint}
        for (table, parts), frame in zip(self._parts.items(), frames, strict=False):
            labelled = frame.with_columns(**{name: pl.lit(v) for name, v in labels.items()})
            parts.append(labelled.select(table.selector))
