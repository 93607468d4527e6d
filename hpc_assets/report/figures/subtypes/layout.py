"""The spatial test: how often neighbouring tiles agree in each slide, against chance."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.colours import BLUE, GREY
from hpc_assets.report.figures.listing import drawing, in_order
from hpc_assets.report.figures.sheet import Heading, Sheet, dashed, dot
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CLUSTERED_BELOW = 0.05
"""The q under which a slide's classes are said to lie together."""


def layout_drawings(results: Results) -> Iterator[Drawing]:
    tested = in_order(results, results.read("subtype_layout").drop_nulls("q"), "slide_id")
    if tested.height:
        yield drawing(
            results,
            partial(draw_layout, tested.select("cohort", "expected_share", "same_share", "q")),
            name="subtype_layout",
            title="Whether tiles of one subtype lie together",
            subtitle="Share of neighbouring tiles that are of one class",
            caption="Each dot is a slide, on a sub-grid of tiles that share no pixel. Above the "
            "diagonal, neighbours agree more often than when the slide's tiles are shuffled. A "
            "slide whose sub-grid has one class, or no neighbours, has no test and no dot.",
        )


def draw_layout(tested: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet, cohorts = Sheet(heading), tested.partition_by("cohort")
    marks = [(f"q < {CLUSTERED_BELOW}", dot(BLUE)), ("Other slides", dot(GREY))]
    sheet.key([*marks, ("Chance", dashed())])
    panels = sheet.panels([part["cohort"][0] for part in cohorts], 2.6, 3)
    for axes, part in zip(panels, cohorts, strict=True):
        colours = [BLUE if q < CLUSTERED_BELOW else GREY for q in part["q"]]
        x, y = part["expected_share", "same_share"]
        axes.plot([0, 1], [0, 1], **dashed())
        axes.scatter(x, y, 18 if len(x) < 200 else 7, colours, alpha=0.75, lw=0, rasterized=True)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel="When shuffled", ylabel="Observed")
    return sheet.finish()
