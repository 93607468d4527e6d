"""How many slides, tiles and patients went in, and why the others were left out."""

from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from hpc_assets.report.page.frames import Row, by_cohort, cohort_names
from hpc_assets.report.results import Results

MOST_LISTED = 200

_MOST_REASONS = 20
_STATUSES = ("excluded", "quarantined", "empty", "pending", "done")
_STAGES = ("listed", "tiled", "composed", "followed", "evaluated")
_SLIDE = ["cohort", "slide_id"]
_MEASURES = {
    "Tissue area (mm²)": ("slide_areas", "area_mm2"),
    "Tissue tiles": ("slide_areas", "n_tiles"),
    "Outlined tumour (mm²)": ("outlines", "area_mm2"),
    "Subtype tiles": ("subtype_calls", "n_tiles"),
}
_QUANTILES = {"least": 0, "lower_quartile": 0.25, "median": 0.5, "upper_quartile": 0.75, "most": 1}


class Capped(NamedTuple):
    rows: list[Row]
    total: int


@dataclass(frozen=True)
class Flow:
    cohorts: list[Row]
    """Slides by status, tiles, and the patients who reached each stage or a later one."""
    slide_sizes: list[Row]
    """The quantiles and the total of each measure of a slide's size, by cohort."""
    slide_reasons: Capped
    patient_reasons: list[Row]
    slides_left_out: Capped
    patients_left_out: Capped
    pin: dict[str, int]


def study_flow(results: Results) -> Flow:
    study, slides, patients = results.study, _slides(results), results.read("patient_flow")
    lost_slides = by_cohort(study, slides.filter(pl.col("status") != "done"), "slide_id")
    lost_patients = by_cohort(
        study, patients.filter(pl.col("reached") != "evaluated"), "patient_id"
    )
    slide_reasons = _tally(lost_slides, "status").sort("n", descending=True, maintain_order=True)
    stage = pl.col("reached").replace_strict(_STAGES, range(len(_STAGES)))
    return Flow(
        cohorts=[_counts(results, slides, cohort) for cohort in cohort_names(study)],
        slide_sizes=_slide_sizes(results).to_dicts(),
        slide_reasons=_capped(slide_reasons, _MOST_REASONS),
        patient_reasons=by_cohort(study, _tally(lost_patients, "reached"), stage).to_dicts(),
        slides_left_out=_capped(lost_slides, MOST_LISTED),
        patients_left_out=_capped(lost_patients, MOST_LISTED),
        pin=_pin(results),
    )


def _slides(results: Results) -> pl.DataFrame:
    """Intake calls every usable slide `pending`. Tiling has the last word."""
    listed = results.read("slides").select(*_SLIDE, "status", "reason")
    tiled = results.read("slide_tiling").select(*_SLIDE, "status", "reason", "n_tiles")
    return listed.join(tiled, on=_SLIDE, how="left", suffix="_tiled").select(
        *_SLIDE,
        "n_tiles",
        status=pl.coalesce("status_tiled", "status"),
        reason=pl.coalesce("reason_tiled", "reason"),
    )


def _counts(results: Results, slides: pl.DataFrame, cohort: str) -> Row:
    slides = slides.filter(cohort=cohort)
    reached = results.read("patient_flow").filter(cohort=cohort)["reached"]
    tiles = slides.filter(status="done")["n_tiles"].sum()
    artefacts = results.read("slide_artefacts").filter(cohort=cohort)["n_artefacts"].sum()
    return {
        "cohort": cohort,
        "slides": slides.height,
        **{status: slides.filter(status=status).height for status in _STATUSES},
        "tiles": tiles,
        "artefacts": artefacts,
        **{stage: reached.is_in(_STAGES[at:]).sum() for at, stage in enumerate(_STAGES)},
    }


def _slide_sizes(results: Results) -> pl.DataFrame:
    value = pl.col("value")
    summaries = (
        results.read(table)
        .select("cohort", value=pl.col(column).cast(pl.Float64))
        .drop_nulls()
        .group_by("cohort")
        .agg(
            slides=pl.len(),
            total=value.sum(),
            **{name: value.quantile(share, "linear") for name, share in _QUANTILES.items()},
        )
        .with_columns(measure=pl.lit(measure), is_area=column == "area_mm2")
        for measure, (table, column) in _MEASURES.items()
    )
    return by_cohort(results.study, pl.concat(summaries))


def _tally(frame: pl.DataFrame, kind: str) -> pl.DataFrame:
    return frame.group_by("cohort", kind, "reason", maintain_order=True).agg(n=pl.len())


def _capped(frame: pl.DataFrame, most: int) -> Capped:
    return Capped(frame.head(most).to_dicts(), frame.height)


def _pin(results: Results) -> dict[str, int]:
    pinned = results.read("training_set")
    now = results.read("slides").filter(cohort=results.study.discovery, status="pending")
    new = now.join(pinned, on=_SLIDE, how="anti").height
    return {
        "slides": pinned.height,
        "patients": pinned["patient_id"].n_unique(),
        "current": now.height,
        "new": new,
        "changed": now.join(pinned, on=pinned.columns, how="anti").height - new,
        "gone": pinned.join(now, on=_SLIDE, how="anti").height,
    }
