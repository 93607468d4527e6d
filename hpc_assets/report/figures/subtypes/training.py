"""The subtype models' loss curves."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.colours import BLUE, ORANGE
from hpc_assets.report.figures.listing import drawing
from hpc_assets.report.figures.sheet import Heading, Sheet, dashed
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POINTS = 50
_LOSSES = {"class_loss": ("Classes", BLUE), "cohort_loss": ("Cohorts (the adversary)", ORANGE)}


def training_drawings(results: Results) -> Iterator[Drawing]:
    steps = results.read("subtype_training").sort("variant", "fold", "step")
    if steps.is_empty():
        return
    run = -(-steps["step"].n_unique() // _MOST_POINTS)
    curves = steps.group_by("variant", "fold", run=(pl.col("step") - 1) // run, maintain_order=True)
    yield drawing(
        results,
        partial(
            draw_training,
            curves.agg(pl.col("step", *_LOSSES).mean()).drop("run"),
            results.read("subtype_classes").height,
        ),
        name="subtype_training",
        title="Training of the subtype models",
        caption="Cross-entropy on the training batches, smoothed, with a line for each fold. Tiles "
        "inherit their slide's label, so the class loss stays well above 0. An adversary that "
        "cannot tell two cohorts apart has a loss of 0.69, and 1.10 with three.",
    )


def draw_training(curves: pl.DataFrame, classes: int, *, heading: Heading) -> Figure:
    sheet, variants = Sheet(heading), curves.partition_by("variant")
    losses = {name: look for name, look in _LOSSES.items() if curves[name].count()}
    keys = [(label, {"color": colour}) for label, colour in losses.values()]
    sheet.key([*keys, ("Guessing the class", dashed())])
    panels = sheet.panels([rows["variant"][0] for rows in variants], 2.2, min(len(variants), 3))
    for axes, rows in zip(panels, variants, strict=True):
        for fold in rows.partition_by("fold"):
            for name, (_, colour) in losses.items():
                axes.plot(fold["step"], fold[name], color=colour, lw=0.9, alpha=0.7)
        axes.axhline(math.log(max(classes, 2)), **dashed())
        axes.set(xlabel="Training step", ylabel="Loss", xlim=(0, None), ylim=(0, None))
        axes.locator_params(axis="x", integer=True, nbins=5)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.grid(axis="y")
    return sheet.finish()
