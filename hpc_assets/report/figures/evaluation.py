"""C-indices, and each model's lead over the baselines."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.forest import Row, forest
from hpc_assets.report.figures.listing import (
    KINDS,
    drawing,
    endpoint_name,
    in_order,
    model_name,
    with_patients_name,
)
from hpc_assets.report.figures.numbers import count, with_interval
from hpc_assets.report.figures.scales import model_dots
from hpc_assets.report.figures.sheet import Heading, Sheet, Style
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COUNTS = ("n_patients", "n_events")
_WITHIN_SITE = {"within_site": "the same, within site"}


def evaluation_drawings(results: Results) -> Iterator[Drawing]:
    scores = in_order(results, results.read("evaluation").sort("kind"))
    if scores["c_index"].count():
        kinds = (
            "The scores are from the bundle's models."
            if results.study.bundle
            else "Nested, later and external values come from models that never saw those "
            "patients' outcomes. A hollow mark is from the cross-validation that chose the model: "
            "it is optimistic, and is not an estimate of performance."
        )
        yield drawing(
            results,
            partial(draw_c_indices, _with_rows_within_site(with_patients_name(scores))),
            name="c_index",
            title="How well each model ranks outcomes",
            subtitle=endpoint_name(results),
            caption="Harrell's C with 95% bootstrap intervals over patients; 0.5 is chance. "
            "Within site, only patients of the same site are compared. " + kinds,
        )
    differences = in_order(results, results.read("c_differences").sort("baseline"))
    if not differences.is_empty():
        columns = ("cohort", "model", "baseline", *_COUNTS, "difference", "low", "high")
        yield drawing(
            results,
            partial(draw_differences, with_patients_name(differences).select(columns)),
            name="c_differences",
            title="The HPC models against the baselines",
            subtitle=endpoint_name(results),
            caption="Each model's validated C-index less a baseline's, on the patients "
            "that both scored, with a paired 95% bootstrap interval. An interval that crosses 0 "
            "does not show that either ranks better.",
        )


def _with_rows_within_site(scores: pl.DataFrame) -> pl.DataFrame:
    """Each C-index within site becomes a row of its own, below the C-index over all sites."""
    scores = scores.with_row_index()
    labels = ("index", "cohort", "model", "kind", *_COUNTS)
    within = scores.drop_nulls("c_within_site").select(
        *labels, c_index="c_within_site", c_low="c_within_site_low", c_high="c_within_site_high"
    )
    parts = [scores.select(within.columns), within.with_columns(kind=pl.lit("within_site"))]
    return pl.concat(parts).sort("index", maintain_order=True).drop("index")


def draw_c_indices(scores: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet = Sheet(heading)
    header = Row(("Cohort and model", "Estimate"), ("Patients", "Events", "C (95% CI)"))
    forest(sheet, header, list(_rows(scores, KINDS | _WITHIN_SITE)), axis="Harrell's C", null=0.5)
    return sheet.finish()


def draw_differences(differences: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet = Sheet(heading)
    names = {baseline: model_name(baseline) for baseline in differences["baseline"]}
    header = Row(("Cohort and model", "Against"), ("Patients", "Events", "Difference (95% CI)"))
    forest(sheet, header, list(_rows(differences, names)), axis="Difference in C", null=0)
    return sheet.finish()


def _rows(table: pl.DataFrame, names: Mapping[str, str]) -> Iterator[Row]:
    dots = model_dots(table["model"])
    for part in table.partition_by("cohort"):
        yield Row((part["cohort"][0],), is_heading=True)
        above = None
        for _, model, kind, patients, events, value, low, high in part.rows():
            is_selection = kind == "selection"
            style: Style = {**dots[model], "mfc": "white"} if is_selection else dots[model]
            labels = ("" if model == above else model_name(model), names[kind])
            numbers = (count(patients), count(events), with_interval(value, low, high))
            yield Row(labels, numbers, value, low, high, style, is_muted=is_selection)
            above = model
