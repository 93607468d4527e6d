"""The scores on which every curve, test and C-index rests: none saw its patient's outcome."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.inputs.intake import OUTCOMES, PATIENTS, SLIDES
from hpc_assets.pipeline.inputs.overlap import overlap_problems, shared_patients
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET, follow_up
from hpc_assets.pipeline.models.nested import NESTED_SCORES
from hpc_assets.pipeline.models.risk import RISK_SCORES
from hpc_assets.survival.shared_training import widened

GROUP = (c.COHORT, c.MODEL, c.KIND)
GROUP_KEY = ("cohort", "model")

VALIDATION_SCORES = Table(
    "validation_scores",
    "Scores that no fit to the patient's outcome has touched, beside that outcome. Use these to "
    "test a model. Log hazards compare only within a `held_out_fold`.",
    (
        *GROUP,
        c.PATIENT_ID,
        c.HELD_OUT_FOLD.or_null(),
        c.LOG_HAZARD,
        c.RISK_GROUP,
        c.TIME_DAYS,
        c.EVENT,
    ),
    key=(*GROUP_KEY, "patient_id"),
)


@Step(
    group="survival",
    writes=(VALIDATION_SCORES,),
    reads=(NESTED_SCORES, RISK_SCORES, OUTCOMES, PATIENTS, SLIDES, TRAINING_SET),
    only_fold="all",
    settings=("discovery", "survival.endpoint", "survival.validation_arms"),
    checks={
        "cohorts_are_independent": "No patient of another cohort is in the training set.",
        "cohorts_can_be_evaluated": "Every validation arm exists, and every patient has an arm.",
    },
)
def validation_scores(work: Work) -> None:
    """Nested scores for training patients, and final scores for the other cohorts' chosen arms."""
    scores = (
        work.read(RISK_SCORES)
        .filter(~pl.col("model").str.contains(":"))
        .drop("fold", "is_training")
    )
    external = (
        _external_patients(work, cohort)
        .join(scores, on=["cohort", "patient_id"])
        .join(follow_up(work, OUTCOMES), on=["cohort", "patient_id"])
        .with_columns(kind=pl.lit("external"))
        for cohort in work.study.cohorts
        if cohort != work.study.discovery
    )
    nested = work.read(NESTED_SCORES).with_columns(kind=pl.lit("nested"))
    work.write_parts(VALIDATION_SCORES, [nested, *external])


@dataclass(frozen=True)
class Scored:
    """One model's patients in one cohort."""

    cohort: str
    model: str
    kind: str
    rows: pl.DataFrame

    def __str__(self) -> str:
        return f"{self.model} in {self.cohort}"

    @property
    def outcomes(self) -> tuple[pl.Series, pl.Series]:
        return self.rows["time_days"], self.rows["event"]

    @property
    def strata(self) -> pl.Series | None:
        return self.rows["held_out_fold"] if self.kind == "nested" else None

    def interval(
        self, estimate: float, low: float, high: float, bounds: tuple[float, float] = (0, 1)
    ) -> tuple[float, float]:
        """A bootstrap interval, widened if the scores share training patients."""
        return widened(estimate, low, high, bounds) if self.kind == "nested" else (low, high)

    def label(self, frame: pl.DataFrame) -> pl.DataFrame:
        names = ("cohort", "model", "kind")
        return frame.with_columns(**{name: pl.lit(getattr(self, name)) for name in names})


def scored_groups(work: Work) -> Iterator[Scored]:
    parts = work.read(VALIDATION_SCORES).partition_by("cohort", "model", "kind", as_dict=True)
    return (Scored(cohort, model, kind, rows) for (cohort, model, kind), rows in parts.items())


def pooled_score() -> pl.Expr:
    """A score that compares across folds, whose penalties differ: its percentile in the fold."""
    return ((pl.col("log_hazard").rank() - 0.5) / pl.len()).over("held_out_fold")


def is_in_validation_arms(work: Work) -> pl.Expr:
    """True throughout a cohort without arms, and everywhere if no arm is chosen."""
    arm, wanted = pl.col("arm"), [name.lower() for name in work.study.survival.validation_arms]
    is_whole = pl.lit(not wanted) | arm.is_null().all().over("cohort")
    return is_whole | arm.str.to_lowercase().is_in(wanted).fill_null(False)


def _external_patients(work: Work, cohort: str) -> pl.DataFrame:
    shared = shared_patients(work.read(SLIDES).filter(cohort=cohort), work.read(TRAINING_SET))
    work.report("cohorts_are_independent", *overlap_problems(cohort, shared))
    patients = work.read(PATIENTS).filter(cohort=cohort)
    _report_unknown_arms(work, patients)
    is_independent = ~pl.col("patient_id").is_in(list(shared))
    return patients.filter(is_in_validation_arms(work), is_independent).select(
        "cohort", "patient_id"
    )


def _report_unknown_arms(work: Work, patients: pl.DataFrame) -> None:
    wanted = work.study.survival.validation_arms
    present = patients["arm"].drop_nulls().unique().sort()
    if not wanted or present.is_empty():
        return
    cohort, listed = patients["cohort"][0], ", ".join(present)
    for arm in wanted:
        if arm.lower() not in present.str.to_lowercase():
            message = f"No arm '{arm}'. Check survival.validation_arms against: {listed}."
            work.report("cohorts_can_be_evaluated", Problem(cohort, message))
    if unknown := patients["arm"].null_count():
        message = f"{unknown} patients have no arm and are not evaluated. Fill in their arms."
        work.report("cohorts_can_be_evaluated", Problem(cohort, message))
