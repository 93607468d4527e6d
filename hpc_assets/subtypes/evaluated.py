"""Which slides are evaluated together, and their scores as arrays."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from hpc_assets.subtypes.accuracy import Codes, Floats

ROLES = ("out_of_fold", "unseen", "adaptation", "calibration")
"""`shared` is not among them: such a patient is in the discovery cohort too."""
POOLED = "all"

IS_EVALUATED = pl.col("role").is_in(ROLES)
IS_CLASSIFIED = pl.col("label_status") == "classified"
IS_IN_SAMPLE = (pl.col("called_by") == "forest") & (pl.col("role") == "calibration") & IS_CLASSIFIED


def with_score_lists(
    slides: pl.DataFrame, scores: pl.DataFrame, classes: Sequence[str], on: Sequence[str]
) -> pl.DataFrame:
    """The slides that have scores, in order of id, with `scores` in the order of `classes`."""
    ordered = scores.sort(pl.col("subtype").cast(pl.Enum(classes)))
    lists = ordered.group_by(on).agg(scores="score")
    return slides.join(lists, on=on).sort("cohort", "patient_id", "slide_id")


def variant_calls(
    calls: pl.DataFrame, scores: pl.DataFrame, classes: Sequence[str]
) -> pl.DataFrame:
    """The evaluated slides under each variant. Any but the cohort's main one calls by majority.

    The column `majority` has the majority's call, also where a forest makes the `call`.
    """
    key = ("cohort", "variant", "slide_id")
    place = pl.col("subtype").cast(pl.Enum(classes))
    ranked = scores.sort("score", "mean_probability", place, descending=[True, True, False])
    majority = ranked.group_by(key).agg(majority=pl.first("subtype"))
    own = calls.filter(IS_EVALUATED).rename({"variant": "main"})
    is_main = pl.col("variant") == pl.col("main")
    slides = own.join(majority, on=("cohort", "slide_id")).with_columns(
        is_main=is_main,
        call=pl.when(is_main).then("call").otherwise("majority"),
        called_by=pl.when(is_main).then("called_by").otherwise(pl.lit("majority")),
    )
    return with_score_lists(slides, scores, classes, key)


def patient_groups(slides: pl.DataFrame) -> Iterator[tuple[str, pl.DataFrame]]:
    """Each role apart, and then all together if there are several."""
    roles = [role for role in ROLES if role in slides["role"]]
    yield from ((role, slides.filter(role=role)) for role in roles)
    if len(roles) > 1:
        yield POOLED, slides


def fairly_called(group: str, slides: pl.DataFrame) -> pl.DataFrame:
    """A forest's calls of the patients that it was fitted on count in their own group only."""
    return slides.filter(~IS_IN_SAMPLE) if group == POOLED else slides


def class_codes(names: pl.Series, classes: Sequence[str]) -> Codes:
    return names.cast(pl.Enum(classes)).to_physical().to_numpy().astype(np.intp)


def patient_codes(slides: pl.DataFrame) -> Codes:
    return slides["patient_id"].rank("dense").to_numpy().astype(np.intp)


def fold_codes(slides: pl.DataFrame) -> Codes | None:
    """Numbers each slide's model, with 0 for the ensemble. None if no slide is out-of-fold."""
    if "out_of_fold" not in slides["role"]:
        return None
    return slides["held_out_fold"].rank("dense").fill_null(0).to_numpy().astype(np.intp)


def score_matrix(lists: pl.Series, classes: Sequence[str]) -> Floats:
    return lists.list.to_array(len(classes)).to_numpy().reshape(-1, len(classes))
