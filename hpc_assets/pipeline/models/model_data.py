"""The pinned patients and covariates of each survival model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from hpc_assets.errors import NotEstimableError
from hpc_assets.lake.step import Work
from hpc_assets.pipeline.hpcs.compositions import TRAINING_COMPOSITIONS, clr_of
from hpc_assets.pipeline.inputs.covariates import TRAINING_COVARIATES, covariates_of
from hpc_assets.pipeline.inputs.folds import FOLDS
from hpc_assets.pipeline.inputs.training_set import TRAINING_OUTCOMES, TRAINING_PATIENTS, follow_up
from hpc_assets.pipeline.models.arm_inputs import ARM_COMPOSITIONS, TRAINING_ARM_OUTCOMES
from hpc_assets.survival.dealing import deal_folds
from hpc_assets.survival.design import Term, all_terms, design_matrix, usable_covariates
from hpc_assets.survival.nested import Candidates

BASELINES = ("clinical", "site")
DISCOVERY_TABLES = (TRAINING_COMPOSITIONS, TRAINING_PATIENTS, TRAINING_OUTCOMES, FOLDS)
ARM_TABLES = (ARM_COMPOSITIONS, TRAINING_ARM_OUTCOMES)
SEARCH_SETTINGS = (
    "discovery",
    "survival.endpoint",
    "survival.alpha_range",
    "survival.alpha_count",
    "folds",
    "seed",
)
_MOST_SITES = 1000
_MEND = "Check the clinical table, and survival.covariates."


@dataclass(frozen=True)
class Baseline:
    patients: pl.DataFrame
    """Those with every covariate."""
    terms: list[Term]
    candidates: Candidates
    notes: list[str]
    """The covariates and patients that are left out, and why."""


def arm_model_name(arms: Sequence[str]) -> str:
    return "hpc:" + "+".join(arm.lower() for arm in arms)


def arm_groups(work: Work) -> dict[str, list[str]]:
    """Each arm model's arms, in lower case."""
    groups = work.study.survival.separate_arms
    return {arm_model_name(arms): [arm.lower() for arm in arms] for arms in groups}


def discovery_patients(work: Work) -> pl.DataFrame:
    """Those with a composition and an outcome."""
    return (
        work.read(TRAINING_PATIENTS)
        .join(follow_up(work, TRAINING_OUTCOMES), on=["cohort", "patient_id"])
        .join(work.read(FOLDS), on="patient_id")
        .join(work.read(TRAINING_COMPOSITIONS), on="patient_id", how="semi")
        .sort("patient_id")
    )


def arm_patients(work: Work, arms: Sequence[str]) -> Iterator[tuple[str, pl.DataFrame]]:
    """Each cohort's pinned patients in these arms who have a composition and an outcome."""
    others = follow_up(work, TRAINING_ARM_OUTCOMES).join(
        work.read(ARM_COMPOSITIONS), on=["cohort", "patient_id"], how="semi"
    )
    for frame in (discovery_patients(work), *others.partition_by("cohort")):
        patients = frame.filter(pl.col("arm").str.to_lowercase().is_in(arms)).sort("patient_id")
        if patients.height:
            yield patients["cohort"][0], patients


def with_folds(work: Work, patients: pl.DataFrame) -> pl.DataFrame:
    """Discovery patients keep the folds of their atlases, and others are dealt their own."""
    if "fold" in patients.columns:
        return patients
    dealt = deal_folds(patients, work.study.folds, work.study.seed, {})
    return patients.with_columns(fold=pl.col("patient_id").replace_strict(dealt))


def pinned_compositions(work: Work, cohort: str, fold: str = "all") -> pl.DataFrame:
    table = TRAINING_COMPOSITIONS if cohort == work.study.discovery else ARM_COMPOSITIONS
    return work.read(table).filter(cohort=cohort, fold=fold)


def hpc_candidates(
    work: Work, patients: pl.DataFrame, fold: str, resolutions: Sequence[float]
) -> Candidates:
    compositions = pinned_compositions(work, patients["cohort"][0], fold)
    if compositions.is_empty():
        raise NotEstimableError(f"Fold {fold} has no HPCs. Add patients.")
    return {resolution: clr_of(patients, compositions, resolution) for resolution in resolutions}


def baseline(work: Work, model: str) -> Baseline:
    """It has no terms if no covariate can be used."""
    patients = discovery_patients(work)
    known = covariates_of(work, patients, TRAINING_PATIENTS, TRAINING_COVARIATES)
    if model == "site":
        frame = known.select("site")
        names, left_out = usable_covariates(frame, most_levels=_MOST_SITES)
    else:
        frame = known.select(work.study.survival.covariates)
        names, left_out = usable_covariates(frame)
    notes = [f"'{name}' is left out, because {cause}. {_MEND}" for name, cause in left_out.items()]
    if not names:
        return Baseline(patients.clear(), [], {}, notes)
    is_complete = frame.select(
        pl.all_horizontal(frame[name].is_not_null() for name in names)
    ).to_series()
    if gaps := (~is_complete).sum():
        lacking = " or ".join(name for name in names if frame[name].has_nulls())
        notes.append(f"{gaps:,} of {frame.height:,} patients have no {lacking}, and are left out.")
    frame = frame.filter(is_complete).select(names)
    terms = all_terms(frame)
    return Baseline(patients.filter(is_complete), terms, {None: design_matrix(frame, terms)}, notes)
