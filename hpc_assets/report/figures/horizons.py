"""Discrimination and calibration at fixed times."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from hpc_assets.report.figures.listing import (
    KINDS,
    by_cohort,
    drawing,
    endpoint_name,
    in_order,
    model_name,
    with_patients_name,
)
from hpc_assets.report.figures.scales import model_dots
from hpc_assets.report.figures.sheet import Heading, Sheet, Style, dashed
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_GROUP = ("model", "kind", "horizon_years")


def auc_drawings(results: Results) -> Iterator[Drawing]:
    areas = with_patients_name(in_order(results, results.read("time_auc").sort("horizon_years")))
    if not areas.is_empty():
        yield drawing(
            results,
            partial(draw_auc, areas.select("cohort", *_GROUP, "auc", "low", "high")),
            name="time_auc",
            title="Time-dependent AUC",
            subtitle=f"{endpoint_name(results)}, in patients unseen by their model",
            caption="How well each score tells patients with an event by that time from those "
            "without, with 95% intervals; 0.5 is chance. A time with too few patients on either "
            "side has no mark. An external cohort's patients are compared within an arm.",
        )


def draw_auc(areas: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet, dots = Sheet(heading), model_dots(areas["model"])
    sheet.key(
        [*((model_name(model), style) for model, style in dots.items()), ("Chance", dashed())]
    )
    cohorts, years = areas.partition_by("cohort"), areas["horizon_years"].unique().sort().to_numpy()
    lowest = np.nanmin(np.r_[0.4, areas["auc"].to_numpy(), areas["low"].to_numpy()])
    panels = sheet.panels([part["cohort"][0] for part in cohorts], 2.6, min(len(cohorts), 2))
    for axes, part in zip(panels, cohorts, strict=True):
        models = part.partition_by("model")
        step = min(0.12, 0.7 / len(models))
        for at, rows in enumerate(models):
            x = np.searchsorted(years, rows["horizon_years"]) + (at - (len(models) - 1) / 2) * step
            _estimates(axes, x, rows["auc"], rows, dots[rows["model"][0]])
        axes.axhline(0.5, **dashed())
        axes.set_xticks(range(len(years)), [f"{year:g}" for year in years])
        axes.set(xlim=(-0.5, len(years) - 0.5), ylim=(lowest - 0.03, 1.01))
        axes.set(xlabel="Years of follow-up", ylabel="AUC")
        axes.grid(axis="y")
    return sheet.finish()


def calibration_drawings(results: Results) -> Iterator[Drawing]:
    table = results.read("calibration").drop_nulls("observed").sort("horizon_years", "risk_bin")
    for cohort, bins in by_cohort(results, table):
        yield drawing(
            results,
            partial(draw_calibration, bins.select(*_GROUP, "predicted", "observed", "low", "high")),
            name=f"calibration_{cohort}",
            title=f"Calibration in {cohort}",
            subtitle=endpoint_name(results),
            caption="Patients are grouped by their predicted risk of an event by each time. The "
            "observed risk is 1 less the Kaplan-Meier estimate, with a 95% interval. Above the "
            "diagonal the model predicts too little risk, and below it too much.",
        )


def draw_calibration(bins: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet, dots = Sheet(heading), model_dots(bins["model"])
    columns = min(max(bins["horizon_years"].n_unique(), 3), 5)
    for rows in bins.partition_by("model", "kind"):
        model, kind = rows["model", "kind"].row(0)
        sheet.key([(f"{model_name(model)}, {KINDS[kind]}", dots[model])])
        sheet.y -= 0.08
        horizons = rows.partition_by("horizon_years")
        years = [part["horizon_years"][0] for part in horizons]
        titles = [f"By {year:g} year{'' if year == 1 else 's'}" for year in years]
        for axes, part in zip(sheet.panels(titles, 1.7, columns), horizons, strict=True):
            axes.plot([0, 1], [0, 1], **dashed())
            style = {**dots[model], "ls": "-", "lw": 1, "ms": 4.5}
            _estimates(axes, part["predicted"], part["observed"], part, style)
            # One scale for each time, so that the models can be compared by eye.
            peers = bins.filter(horizon_years=part["horizon_years"][0])
            _risk_axes(axes, np.nanmax(peers["predicted", "observed", "high"].to_numpy()))
    return sheet.finish()


def _risk_axes(axes: Axes, highest: float) -> None:
    most = next(end for end in (0.1, 0.2, 0.4, 0.6, 0.8, 1) if highest <= end or end == 1)
    ticks, limits = [0, most / 2, most], (-0.02 * most, 1.02 * most)
    axes.set_xticks(ticks, [f"{tick:.0%}" for tick in ticks])
    axes.set_yticks(ticks, [f"{tick:.0%}" for tick in ticks])
    axes.set(xlim=limits, ylim=limits, xlabel="Predicted risk", ylabel="Observed risk")


def _estimates(axes: Axes, x: ArrayLike, y: ArrayLike, rows: pl.DataFrame, style: Style) -> None:
    low, high = rows["low"].to_numpy(), rows["high"].to_numpy()
    axes.vlines(np.asarray(x), low, high, style["color"], lw=1.1, alpha=0.6)
    axes.plot(x, y, clip_on=False, **style)
