"""Agreement between the first and second sections of each patient, and between cohorts."""

from dataclasses import replace

import polars as pl

from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.subtypes.makeup import SLIDE_SUBTYPE_HPCS
from hpc_assets.pipeline.subtypes.tables import (
    SUBTYPE,
    SUBTYPE_CALLS,
    SUBTYPE_CLASSES,
    SUBTYPE_SCORES,
)
from hpc_assets.pipeline.subtypes.training_set import class_names
from hpc_assets.subtypes.agreement import call_agreement, score_correlation, section_pairs
from hpc_assets.subtypes.evaluated import class_codes
from hpc_assets.subtypes.patterns import LEAST_TILES, match_patterns

_PAIRS = replace(c.N_PATIENTS, description="Patients with a first and a second section.")

SUBTYPE_AGREEMENT = Table(
    "subtype_agreement",
    "How often a patient's first two sections get the same call.",
    (
        c.COHORT,
        _PAIRS,
        Column("equal_share", "DOUBLE", "Share of them whose two calls are equal."),
        Column("kappa", "DOUBLE", "Cohen's kappa; null if every call is of one class.", True),
        replace(c.LOW, description="Start of kappa's 95% bootstrap interval, from 10 patients up."),
        c.HIGH,
    ),
    key=("cohort",),
)
SUBTYPE_SCORE_AGREEMENT = Table(
    "subtype_score_agreement",
    "How alike each class's score is in those two sections.",
    (
        c.COHORT,
        SUBTYPE,
        _PAIRS,
        Column("correlation", "DOUBLE", "Pearson's; null if under 3 patients, or constant.", True),
    ),
    key=("cohort", "subtype"),
)
SUBTYPE_PATTERNS = Table(
    "subtype_patterns",
    "Whether each class is called on the same HPCs in each cohort as in the reference cohort.",
    (
        c.COHORT,
        Column(
            "reference",
            "VARCHAR",
            "The discovery cohort or, under a bundle, the largest. In its own rows, each patient "
            "is matched with its other patients.",
        ),
        replace(SUBTYPE, description="The tiles' class; null for the mean over classes.").or_null(),
        replace(
            c.N_PATIENTS,
            description=f"Patients with at least {LEAST_TILES} HPC tiles' area in the class.",
        ),
        Column(
            "matched_share",
            "DOUBLE",
            "Share of them whose HPCs under that class are more like the reference's under the "
            "same class than under any other.",
        ),
        replace(c.LOW, description="Start of the 95% bootstrap interval, from 5 patients up."),
        c.HIGH,
        Column("chance", "DOUBLE", "The mean's value if HPCs and classes were unrelated.", True),
        Column("nearest_subtype", "VARCHAR", "The reference's class that most are like.", True),
        Column(
            "correlation",
            "DOUBLE",
            "Pearson's, over HPCs, between what sets the class apart here and in the reference.",
            True,
        ),
    ),
    key=("cohort", "subtype"),
)


@Step(
    group="subtypes",
    writes=(SUBTYPE_AGREEMENT, SUBTYPE_SCORE_AGREEMENT, SUBTYPE_PATTERNS),
    reads=(SUBTYPE_CLASSES, SUBTYPE_CALLS, SUBTYPE_SCORES, SLIDE_SUBTYPE_HPCS),
    settings=("seed", "survival.bootstrap_draws", "discovery"),
    version=2,
)
def subtype_agreement(work: Work) -> None:
    """Agreement of the calls in a patient's two sections, and of each subtype's HPCs in cohorts."""
    classes, study = class_names(work), work.study
    pairs = section_pairs(work.read(SUBTYPE_CALLS), work.read(SUBTYPE_SCORES))
    calls, scores = [], []
    for rows in pairs.partition_by("cohort", "subtype"):
        cohort, subtype = rows["cohort", "subtype"].row(0)
        correlation = score_correlation(rows["score"].to_numpy(), rows["second_score"].to_numpy())
        scores.append((cohort, subtype, rows.height, correlation))
    for rows in pairs.filter(pl.col("subtype").is_in(classes[:1])).partition_by("cohort"):
        first, second = (class_codes(rows[name], classes) for name in ("call", "second_call"))
        found = call_agreement(first, second, study.seed, study.survival.bootstrap_draws)
        calls.append((rows["cohort"][0], rows.height, *found))
    work.write(SUBTYPE_AGREEMENT, SUBTYPE_AGREEMENT.from_rows(calls))
    work.write(SUBTYPE_SCORE_AGREEMENT, SUBTYPE_SCORE_AGREEMENT.from_rows(scores))
    patients = work.read(SUBTYPE_CALLS).select("cohort", "slide_id", "patient_id")
    amounts = work.read(SLIDE_SUBTYPE_HPCS).join(patients, on=("cohort", "slide_id"))
    matches = match_patterns(amounts, study.discovery, study.seed, study.survival.bootstrap_draws)
    rows = pl.DataFrame([each._asdict() for each in matches], SUBTYPE_PATTERNS.schema)
    work.write(SUBTYPE_PATTERNS, rows)
