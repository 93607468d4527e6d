"""The pinned patients' cross-validation folds."""

import polars as pl

from hpc_assets.errors import NotEstimableError, StudyError
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.inputs.pins import REFIT
from hpc_assets.pipeline.inputs.training_set import TRAINING_OUTCOMES, TRAINING_PATIENTS, follow_up
from hpc_assets.survival.dealing import deal_folds

FOLDS = Table(
    "folds",
    "The cross-validation fold of each pinned patient.",
    (c.PATIENT_ID, Column("fold", "VARCHAR", "The fold that holds the patient out.")),
    key=("patient_id",),
)
FORMER_FOLDS = FOLDS.again("former_folds", "Patients no longer pinned, in case they return.")


@Step(
    group="fit",
    writes=(FOLDS, FORMER_FOLDS),
    reads=(TRAINING_PATIENTS, TRAINING_OUTCOMES),
    settings=("folds.count", "folds.by", "seed", "discovery", "survival.endpoint"),
    always_runs=True,
)
def folds(work: Work) -> None:
    """Patient folds, balanced on stage, event and time. A patient keeps theirs across refits."""
    outcomes = follow_up(work, TRAINING_OUTCOMES)
    patients = work.read(TRAINING_PATIENTS).join(outcomes, on=["cohort", "patient_id"], how="left")
    kept = _kept_folds(work, has_outcomes=not outcomes.is_empty())
    try:
        dealt = deal_folds(patients, work.study.folds, work.study.seed, kept)
    except NotEstimableError as error:
        raise StudyError(
            f"Cohort '{work.cohort}': {error} {REFIT} if you change a table."
        ) from error
    was_balanced = bool(kept and work.previous and work.previous.facts["is_balanced"])
    work.facts["is_balanced"] = was_balanced or not outcomes.is_empty()
    work.write(FOLDS, FOLDS.from_rows(list(dealt.items())))
    work.write(FORMER_FOLDS, FOLDS.from_rows([row for row in kept.items() if row[0] not in dealt]))


def without_held_out(work: Work, frame: pl.DataFrame) -> pl.DataFrame:
    """The rows that this fold's models may be fitted on."""
    return frame.join(work.read(FOLDS).filter(fold=work.fold), on="patient_id", how="anti")


def _kept_folds(work: Work, has_outcomes: bool) -> dict[str, str]:
    last, study = work.previous, work.study
    if last is None or not work.lake.is_intact(last):
        return {}
    was = (last.settings["folds.count"], last.settings["seed"], last.settings["discovery"])
    if was != (study.folds.count, study.seed, study.discovery):
        return {}
    if last.settings.get("folds.by", "patient") != study.folds.by:
        return {}
    # Folds dealt without outcomes are not balanced on them, and no Cox model rests on them.
    if has_outcomes and not last.facts["is_balanced"]:
        return {}
    return dict(work.lake.read(FOLDS, last.tables.values()).rows())
