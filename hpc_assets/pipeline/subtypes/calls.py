"""Each slide's and each patient's scores and calls."""

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline.inputs.omics import SUBTYPE_LABELS
from hpc_assets.pipeline.subtypes import tables as t
from hpc_assets.pipeline.subtypes.forest import SUBTYPE_FOREST, read_forest
from hpc_assets.pipeline.subtypes.training_set import class_names
from hpc_assets.subtypes.calls import make_calls
from hpc_assets.subtypes.similarity import respelt

_CHECK = "labels_are_learnt_classes"


@Step(
    group="subtypes",
    writes=(t.SUBTYPE_SCORES,),
    reads=(t.SUBTYPE_SLIDES, t.SUBTYPE_VARIANT_SCORES),
    partitioned_by=("cohort",),
)
def subtype_scores(work: Work) -> None:
    """Each slide's share of tiles in each class, by the ensemble that calls its cohort."""
    work.write(t.SUBTYPE_SCORES, _scores(work).select(t.SUBTYPE_SCORES.schema.names()))


@Step(
    group="subtypes",
    writes=(t.SUBTYPE_CALLS, t.PATIENT_SUBTYPES, t.PATIENT_SUBTYPE_SCORES),
    reads=(
        *(t.SUBTYPE_SLIDES, t.SUBTYPE_VARIANT_SCORES, t.SUBTYPE_CLASSES),
        *(SUBTYPE_FOREST, SUBTYPE_LABELS),
    ),
    after=(t.SUBTYPE_SCORES,),
    partitioned_by=("cohort",),
    settings=("subtyping.secondary_share",),
    checks={_CHECK: "Every label of the cohort is a class that the model knows."},
)
def subtype_calls(work: Work) -> None:
    """The subtype of each slide and each patient, with a secondary call and the entropy."""
    slides, scores = work.read(t.SUBTYPE_SLIDES), _scores(work)
    if slides.is_empty():
        for table in subtype_calls.writes:
            work.write_parts(table, [])
        return
    slides = slides.join(_labels(work, slides), on="patient_id")
    # A running sum has one order of addition, and so one last bit.
    pooled = scores.group_by("patient_id", "subtype").agg(
        (pl.col("score", "mean_probability") * pl.col("n_tiles")).cum_sum().last()
        / pl.col("n_tiles").sum()
    )
    patients = slides.group_by("patient_id", "variant", "role", "label", "label_status").agg(
        pl.col("n_tiles").sum(), n_slides=pl.len()
    )
    sections = slides.drop("held_out_fold", "pack").with_columns(section=_section())
    work.write(t.SUBTYPE_CALLS, _call(work, sections, scores, "slide_id"))
    work.write(t.PATIENT_SUBTYPES, _call(work, patients, pooled, "patient_id"))
    work.write(t.PATIENT_SUBTYPE_SCORES, pooled.drop("mean_probability"))


def _scores(work: Work) -> pl.DataFrame:
    scores, slides = work.read(t.SUBTYPE_VARIANT_SCORES), work.read(t.SUBTYPE_SLIDES)
    return scores.join(slides, on=["cohort", "variant", "slide_id"], maintain_order="left")


def _section() -> pl.Expr:
    """Numbers in ids count as numbers, so that `A_2` comes before `A_10`."""
    padded = pl.col("slide_id").str.replace_all(r"\d+", "0" * 12 + "$0")
    return padded.str.replace_all(r"0*(\d{12})", "$1").rank("ordinal").over("patient_id")


def _call(work: Work, samples: pl.DataFrame, scores: pl.DataFrame, key: str) -> pl.DataFrame:
    classes = class_names(work)
    ordered = scores.sort(key, pl.col("subtype").replace_strict(classes, range(len(classes))))
    shares, means = (
        ordered[name].to_numpy().reshape(-1, len(classes)) for name in ("score", "mean_probability")
    )
    least = work.study.subtyping.secondary_share
    return samples.sort(key).hstack(make_calls(shares, means, classes, least, read_forest(work)))


def _labels(work: Work, slides: pl.DataFrame) -> pl.DataFrame:
    classes, given = class_names(work), work.read(SUBTYPE_LABELS)
    label = pl.col("label")
    status = (
        pl.when(label.is_null())
        .then(pl.lit("unclassified"))
        .when(label.is_in(classes))
        .then(pl.lit("classified"))
        .otherwise(pl.lit("other"))
    )
    given = respelt(given.select("patient_id", label="subtype"), classes, "label")
    labels = (
        slides.select("patient_id")
        .unique()
        .join(given.with_columns(label_status=status), on="patient_id", how="left")
        .with_columns(pl.col("label_status").fill_null("absent"))
    )
    for name, count in sorted(labels.filter(label_status="other")["label"].value_counts().rows()):
        message = (
            f"The label of {count} patients is none of the learnt classes ({', '.join(classes)}), "
            "so they are called but not evaluated. Check its spelling."
        )
        work.report(_CHECK, Problem(name, message))
    return labels
