"""What the subtype models have seen of each patient, and so which of them may score a slide."""

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.lake.step import Work
from hpc_assets.pipeline.inputs.folds import FOLDS
from hpc_assets.pipeline.inputs.intake import SLIDES
from hpc_assets.pipeline.inputs.overlap import shared_patients
from hpc_assets.pipeline.inputs.pins import REFIT
from hpc_assets.pipeline.subtypes.pins import TRAINING_SUBTYPE_SLIDES
from hpc_assets.pipeline.subtypes.training_set import SUBTYPE_TRAINING_SET

ROLE_TABLES = (SLIDES, SUBTYPE_TRAINING_SET, TRAINING_SUBTYPE_SLIDES, FOLDS)
_CHECK = "patients_are_in_one_fold"
ROLE_CHECK = {_CHECK: "No patient's id and slides are pinned in different folds."}


def slide_roles(work: Work) -> pl.DataFrame:
    """Each slide's patient, role and held-out fold. A patient is known by id or by slide bytes."""
    slides, fitted = _with_folds(work), work.read(SUBTYPE_TRAINING_SET)

    def is_among(others: pl.DataFrame) -> pl.Expr:
        return pl.col("patient_id").is_in(list(shared_patients(slides, others)))

    role = (
        pl.when((pl.col("n_folds") == 1) & (work.cohort == work.study.discovery))
        .then(pl.lit("out_of_fold"))
        .when(pl.col("n_folds") > 0)
        .then(pl.lit("shared"))
        .when(is_among(fitted.filter("is_calibration", cohort=work.cohort)))
        .then(pl.lit("calibration"))
        .when(is_among(fitted.filter("is_adaptation")))
        .then(pl.lit("adaptation"))
        .otherwise(pl.lit("unseen"))
    )
    message = (
        "Their id and slides were pinned as different patients, in different folds. No model left "
        f"them out whole, so they are called but not evaluated. {REFIT}."
    )
    merged = slides.filter(pl.col("n_folds") > 1)["patient_id"].unique().sort()
    work.report(_CHECK, *(Problem(patient, message) for patient in merged))
    return slides.select("slide_id", "patient_id", "held_out_fold", role=role)


def _with_folds(work: Work) -> pl.DataFrame:
    pinned = work.read(TRAINING_SUBTYPE_SLIDES).filter(cohort=work.study.discovery)
    pinned = pinned.join(work.read(FOLDS), on="patient_id")
    by_content = dict(pinned["sha256", "fold"].rows())
    by_id = {patient.casefold(): fold for patient, fold in pinned["patient_id", "fold"].rows()}
    slides = work.read(SLIDES).filter(status="pending")
    of_slide = pl.Series([by_content.get(each) for each in slides["sha256"]], dtype=pl.String)
    of_id = pl.Series(
        [by_id.get(each.casefold()) for each in slides["patient_id"]], dtype=pl.String
    )
    folds = pl.col("of_slide").append(pl.col("of_id")).drop_nulls()
    return slides.with_columns(of_slide=of_slide, of_id=of_id).with_columns(
        held_out_fold=pl.coalesce("of_slide", folds.min().over("patient_id")),
        n_folds=folds.n_unique().over("patient_id"),
    )
