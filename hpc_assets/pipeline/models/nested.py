"""Out-of-fold scores from a search that never saw the patient's fold, for every model."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import polars as pl

from hpc_assets.errors import NotEstimableError
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.inputs.covariates import TRAINING_COVARIATES
from hpc_assets.pipeline.models import model_data as data
from hpc_assets.pipeline.models.cox import CHOSEN_MODEL, alphas_of
from hpc_assets.pipeline.models.further_models import ARM_MODELS, BASELINE_MODELS
from hpc_assets.progress import progress
from hpc_assets.survival.horizons import breslow
from hpc_assets.survival.nested import Candidates, score_fold

_CHECK = "models_have_nested_scores"
_FIT = (c.COHORT, c.MODEL, c.HELD_OUT_FOLD)

NESTED_SCORES = Table(
    "nested_scores",
    "Each training patient's score from a model that was chosen and fitted without their fold. "
    "Log hazards compare only within a fold.",
    (*_FIT, c.PATIENT_ID, c.LOG_HAZARD, c.RISK_GROUP, c.TIME_DAYS, c.EVENT),
    key=("cohort", "model", "patient_id"),
)
NESTED_CHOICES = Table(
    "nested_choices",
    "What the inner cross-validation chose for each held-out fold.",
    (*_FIT, c.RESOLUTION.or_null(), c.ALPHA),
    key=("cohort", "model", "held_out_fold"),
)
NESTED_HAZARDS = Table(
    "nested_hazards",
    "Breslow's cumulative hazard of each of those fits, at a log hazard of 0.",
    (
        *_FIT,
        Column("time_days", "DOUBLE", "Days of follow-up."),
        Column("cumulative_hazard", "DOUBLE", "The hazard summed up to and including then."),
    ),
    key=("cohort", "model", "held_out_fold", "time_days"),
)
_TABLES = (NESTED_SCORES, NESTED_CHOICES, NESTED_HAZARDS)
_Parts = dict[Table, list[pl.DataFrame]]


@Step(
    group="fit",
    writes=_TABLES,
    reads=(
        *data.DISCOVERY_TABLES,
        *data.ARM_TABLES,
        TRAINING_COVARIATES,
        CHOSEN_MODEL,
        BASELINE_MODELS,
        ARM_MODELS,
    ),
    settings=(
        *data.SEARCH_SETTINGS,
        "atlas.resolutions",
        "survival.covariates",
        "survival.separate_arms",
    ),
    checks={_CHECK: "Every model's search could be repeated without each of its folds."},
)
def nested_scores(work: Work) -> None:
    """For each fold, an inner cross-validation chooses the model, which then scores it once."""
    parts: _Parts = {table: [] for table in _TABLES}
    if work.read(CHOSEN_MODEL)["alpha"].count():
        patients = data.discovery_patients(work)
        of_fold = partial(
            data.hpc_candidates, work, patients, resolutions=work.study.atlas.resolutions
        )
        _nest(work, parts, "hpc", patients, of_fold)
    for model in work.read(BASELINE_MODELS).drop_nulls("alpha")["model"]:
        baseline = data.baseline(work, model)
        _nest(work, parts, model, baseline.patients, partial(_same, baseline.candidates))
    choices = pl.concat([NESTED_CHOICES.empty(), *parts[NESTED_CHOICES]]).filter(model="hpc")
    resolutions = dict(choices["held_out_fold", "resolution"].rows())
    for model, patients in _fitted_arms(work):
        _nest(work, parts, model, patients, partial(_arm_candidates, work, patients, resolutions))
    for table, frames in parts.items():
        work.write_parts(table, frames)


def _nest(
    work: Work,
    parts: _Parts,
    model: str,
    patients: pl.DataFrame,
    of_fold: Callable[[str], Candidates],
) -> None:
    """Adds every fold or none, since an estimate from the easier folds would be biased."""
    cohort, study, folds = patients["cohort"][0], work.study, patients["fold"].unique().sort()
    found: list[tuple[Table, pl.DataFrame]] = []
    with work.attempt(_CHECK, f"{model} in {cohort}"):
        for fold in progress(folds, len(folds), f"Nested folds of {model}"):
            try:
                chosen, scores = score_fold(
                    patients, of_fold(fold), fold, alphas_of(work), study.folds, study.seed
                )
            except NotEstimableError as error:
                raise NotEstimableError(
                    f"No nested estimate. Without fold {fold}: {error}"
                ) from error
            frames = (
                scores,
                pl.DataFrame({"resolution": [chosen.resolution], "alpha": [chosen.alpha]}),
                breslow(*chosen.training["time_days", "event", "log_hazard"]),
            )
            labels = {
                "cohort": pl.lit(cohort),
                "model": pl.lit(model),
                "held_out_fold": pl.lit(fold),
            }
            for table, frame in zip(_TABLES, frames, strict=True):
                found.append(
                    (table, table.conform(frame.with_columns(**labels)[table.schema.names()]))
                )
        for table, frame in found:
            parts[table].append(frame)


def _same(candidates: Candidates, _: str) -> Candidates:
    return candidates


def _fitted_arms(work: Work) -> Iterator[tuple[str, pl.DataFrame]]:
    fitted = work.read(ARM_MODELS).drop_nulls("alpha")["cohort", "model"].rows()
    for model, arms in data.arm_groups(work).items():
        for cohort, patients in data.arm_patients(work, arms):
            if (cohort, model) in fitted:
                yield model, data.with_folds(work, patients)


def _arm_candidates(
    work: Work, patients: pl.DataFrame, nested: Mapping[str, float], fold: str
) -> Candidates:
    """Discovery outcomes chose the reported resolution, so those arms take their fold's own."""
    chosen = work.read(CHOSEN_MODEL).row(0, named=True)
    if patients["cohort"][0] != work.study.discovery:
        return data.hpc_candidates(work, patients, "all", [chosen["resolution"]])
    if chosen["alpha"] is None:
        return data.hpc_candidates(work, patients, fold, [chosen["resolution"]])
    if fold not in nested:
        raise NotEstimableError("Model `hpc` has no nested choice of resolution either.")
    return data.hpc_candidates(work, patients, fold, [nested[fold]])
