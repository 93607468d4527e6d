"""The pinned patients and covariates of each survival model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from hpc_assets.errors import NotEstimableError
from hpc_assets.lake.step import Work
from hpc_assets.pipeline.hpcs.compositions import TRAINING_COMPOSITIONS, clr_of
from hpc_assets.pipeline.inputs.covariates import TRAINING_COVARIATES, covariates_of
from hpc_assets.pipeline.inputs.folds import FOLDS
from hpc_assets.pipeline.inputs.training_set import TRAINING_OUTCOMES, TRAINING_PATIENTS, follow_up
from hpc_assets.pipeline.models.arm_inputs import ARM_COMPOSITIONS, TRAINING_ARM_OUTCOMES
from hpc_assets.pipeline.models.cox import ALPHA_SETTINGS
from hpc_assets.survival.dealing import deal_folds
from hpc_assets.survival.design import Term, all_terms, design_matrix, usable_covariates
from hpc_assets.survival.efron import Floats

BASELINES = ("clinical", "site")
DISCOVERY_TABLES = (TRAINING_COMPOSITIONS, TRAINING_PATIENTS, TRAINING_OUTCOMES, FOLDS)
ARM_TABLES = (ARM_COMPOSITIONS, TRAINING_ARM_OUTCOMES)
SEARCH_SETTINGS = ("discovery", "survival.endpoint", *ALPHA_SETTINGS, "folds", "seed")
_MOST_SITES = 1000
_MEND = "Check the clinical table, and survival.covariates."


@dataclass(frozen=True)
class Design:
    """One model's patients and covariates: its `terms`, and then the HPCs if it has them."""

    patients: pl.DataFrame
    """Those with every covariate."""
    terms: Sequence[Term]
    values: Floats
    """A row of the terms' values for each patient."""
    has_hpcs: bool
    notes: Sequence[str] = ()
    """The covariates and patients that are left out, and why."""

    @property
    def cohort(self) -> str:
        return str(self.patients["cohort"][0])

    @property
    def n_clinical(self) -> int:
        """How many covariates have a penalty of their own, apart from the HPCs'."""
        return len(self.terms) if self.has_hpcs else 0

    def matrix(self, work: Work, fold: str, resolution: float) -> Floats:
        """Patients by covariates, with the CLR values in the HPCs of this fold's atlas."""
        if not self.has_hpcs:
            return self.values
        compositions = pinned_compositions(work, self.cohort, fold)
        if compositions.is_empty():
            raise NotEstimableError(f"Fold {fold} has no HPCs. Add patients.")
        return np.hstack([self.values, clr_of(self.patients, compositions, resolution)])


def hpc_design(patients: pl.DataFrame) -> Design:
    return Design(patients, (), np.empty((patients.height, 0)), has_hpcs=True)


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


def baseline(work: Work, model: str) -> Design:
    """The design of `clinical`, `site` or `combined`. It has no terms if none can be used."""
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
        return Design(patients.clear(), (), np.empty((0, 0)), False, notes)
    is_complete = frame.select(
        pl.all_horizontal(frame[name].is_not_null() for name in names)
    ).to_series()
    if gaps := (~is_complete).sum():
        lacking = " or ".join(name for name in names if frame[name].has_nulls())
        notes.append(f"{gaps:,} of {frame.height:,} patients have no {lacking}, and are left out.")
    frame = frame.filter(is_complete).select(names)
    terms = all_terms(frame)
    values = design_matrix(frame, terms)
    return Design(patients.filter(is_complete), terms, values, model == "combined", notes)
