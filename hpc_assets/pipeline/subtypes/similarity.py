"""Cosine similarity between the image's scores and RNA's, against two random classifiers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from hpc_assets.errors import NotEstimableError, Problem
from hpc_assets.inputs.spelling import listed
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.subtypes.rna_scores import (
    RNA_CALL,
    RNA_CALLS,
    RNA_SCORES,
    RNA_SECONDARY_CALL,
)
from hpc_assets.pipeline.subtypes.tables import SUBTYPE_CALLS, SUBTYPE_CLASSES, SUBTYPE_SCORES
from hpc_assets.pipeline.subtypes.training_set import class_names
from hpc_assets.progress import progress
from hpc_assets.subtypes.evaluated import IS_EVALUATED, score_matrix, with_score_lists
from hpc_assets.subtypes.fdr import q_values
from hpc_assets.subtypes.similarity import NULLS, call_groups, cosines, rank_sum_tests, respelt

_CHECK = "rna_scores_match_the_classes"
_SECTION = Column("section", "INTEGER", "The slide's place among its patient's, from 1.")

SUBTYPE_SIMILARITY = Table(
    "subtype_similarity",
    "Whether the image's scores are more like RNA's than a random classifier's, by RNA call.",
    (
        c.COHORT,
        replace(_SECTION, description="1 or 2: a patient's sections are tested apart."),
        Column(
            "null_model",
            "VARCHAR",
            "`dirichlet`: scores from a flat Dirichlet. `shuffled`: the image's own, shuffled "
            "between the cohort's patients.",
        ),
        replace(RNA_CALL, description="The primary RNA call; null for all patients.").or_null(),
        replace(RNA_SECONDARY_CALL, description="The secondary one; null for those without."),
        c.N_PATIENTS,
        Column("median_cosine", "DOUBLE", "Their median cosine similarity."),
        Column("null_median", "DOUBLE", "The random classifier's."),
        Column(
            "superiority",
            "DOUBLE",
            "The rank-sum statistic, as the chance that a cosine is above one of the null's.",
        ),
        Column("p", "DOUBLE", "One-sided, from `subtyping.permutations` draws of that statistic."),
        Column("q", "DOUBLE", "Benjamini-Hochberg, within the cohort, section and null."),
    ),
    key=("cohort", "section", "null_model", "rna_call", "rna_secondary_call"),
)
SUBTYPE_COSINES = Table(
    "subtype_cosines",
    "Each slide's scores against its patient's RNA scores.",
    (
        *(c.COHORT, c.SLIDE_ID, c.PATIENT_ID, _SECTION, RNA_CALL, RNA_SECONDARY_CALL),
        Column("cosine", "DOUBLE", "Over the learnt classes: 1 is alike, and 0 shares no class."),
    ),
    key=("cohort", "slide_id"),
)


@Step(
    group="subtypes",
    writes=(SUBTYPE_SIMILARITY, SUBTYPE_COSINES),
    reads=(SUBTYPE_CLASSES, SUBTYPE_CALLS, SUBTYPE_SCORES, RNA_SCORES, RNA_CALLS),
    settings=("seed", "subtyping.permutations"),
    checks={_CHECK: "The RNA scores have a column for each learnt class, and for no other."},
)
def subtype_similarity(work: Work) -> None:
    """Cosine similarity of image and RNA scores, by primary and secondary RNA call."""
    classes, paired = class_names(work), []
    for rna in work.read(RNA_SCORES).partition_by("cohort") if classes else ():
        with work.attempt(_CHECK, rna["cohort"][0]):
            paired.append(_paired(work, rna, classes))
    sections = [
        rows
        for slides in paired
        for rows in slides.filter(pl.col("section") <= 2).partition_by("section")
    ]
    tests = [
        _tests(work, rows, null, classes)
        for rows in progress(sections, len(sections), "Testing cosine similarities")
        for null in NULLS
    ]
    work.write_parts(SUBTYPE_SIMILARITY, tests)
    work.write_parts(SUBTYPE_COSINES, (slides.select(*SUBTYPE_COSINES.schema) for slides in paired))


def _paired(work: Work, rna: pl.DataFrame, classes: Sequence[str]) -> pl.DataFrame:
    """The cohort's slides with both lists of scores, and their cosine."""
    cohort, patient = rna["cohort"][0], ("cohort", "patient_id")
    calls = respelt(work.read(RNA_CALLS), classes, RNA_CALL.name, RNA_SECONDARY_CALL.name)
    slides = work.read(SUBTYPE_CALLS).filter(IS_EVALUATED).join(calls, on=patient)
    slides = with_score_lists(slides, _of_learnt_classes(work, rna, classes), classes, patient)
    slides = slides.rename({"scores": "rna"})
    is_blank = slides["rna"].list.sum() == 0
    if is_blank.any():
        ids = listed(slides.filter(is_blank)["patient_id"].unique().sort(), 5)
        message = f"No cosine for {ids}, whose RNA scores are 0 for every learnt class."
        work.report(_CHECK, Problem(cohort, message))
    slides = with_score_lists(
        slides.filter(~is_blank), work.read(SUBTYPE_SCORES), classes, ("cohort", "slide_id")
    )
    if slides.is_empty():
        raise NotEstimableError(
            "No patient with RNA scores has a subtype call that can be evaluated. Check that the "
            "cohort's slides have subtype tiles, and that its patients are not discovery's too."
        )
    image, theirs = (score_matrix(slides[name], classes) for name in ("scores", "rna"))
    return slides.with_columns(cosine=cosines(image, theirs))


def _of_learnt_classes(work: Work, rna: pl.DataFrame, classes: Sequence[str]) -> pl.DataFrame:
    rna = respelt(rna, classes, "subtype")
    cohort, given = rna["cohort"][0], rna["subtype"].unique().sort().to_list()
    if missing := [name for name in classes if name not in given]:
        raise NotEstimableError(
            f"No cosine similarity: `cohorts.{cohort}.rna_scores` has columns for {listed(given)}, "
            f"but none for the learnt {listed(missing)}. Add them, or map each with "
            "`columns: {SUBTYPE: ITS NAME}`."
        )
    if spare := [name for name in given if name not in classes]:
        message = (
            f"The cosine similarity leaves out the RNA scores of {listed(spare)}, which the model "
            "did not learn. Add discovery patients of that class, and refit."
        )
        work.report(_CHECK, Problem(cohort, message))
    return rna.filter(pl.col("subtype").is_in(classes))


def _tests(work: Work, slides: pl.DataFrame, null: str, classes: Sequence[str]) -> pl.DataFrame:
    image, rna = (score_matrix(slides[name], classes) for name in ("scores", "rna"))
    groups, random = call_groups(slides), np.random.default_rng(work.study.seed)
    draws = work.study.subtyping.permutations
    found = rank_sum_tests(image, rna, list(groups.values()), NULLS[null], draws, random)
    q = q_values(pl.Series([each.p for each in found]))
    key = (*slides["cohort", "section"].row(0), null)
    rows = zip(groups.items(), found, q, strict=True)
    return SUBTYPE_SIMILARITY.from_rows(
        [(*key, *calls, len(members), *each, rate) for (calls, members), each, rate in rows]
    )
