"""Kaplan-Meier curves of the risk groups, with the numbers at risk."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hpc_assets.inputs.outcomes import DAYS_PER
from hpc_assets.report.figures.colours import BLUE, MUTED, RED
from hpc_assets.report.figures.fonts import shortened
from hpc_assets.report.figures.listing import (
    KINDS,
    by_model,
    drawing,
    endpoint_name,
    model_name,
    patients_name,
)
from hpc_assets.report.figures.numbers import count, counted, p_value, with_interval
from hpc_assets.report.figures.sheet import BELOW_AXES, LEFT, RIGHT, Heading, Sheet, dot
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_YEAR = DAYS_PER["years"]
_GROUPS = {"low": ("Low risk", BLUE), "high": ("High risk", RED)}
_COLUMNS = (
    "risk_group",
    "time_days",
    "n_at_risk",
    "n_events",
    "n_censored",
    "survival",
    "low",
    "high",
)
_SOURCES = {
    "nested": "Each patient was scored by a model chosen and fitted without their fold. The "
    "p-value and the ratio's interval allow for the folds sharing training patients.",
    "external": "The patients were scored by the final model, which saw none of them. If they "
    "are in several arms, the curves pool the arms, and the test and ratio are stratified by arm.",
    "later": "The patients arrived after the final model was fitted, and were scored by it.",
}
_BUNDLE = (
    "The patients were scored by the bundle's model. If they are in several arms, the curves pool "
    "the arms, and the test and ratio are stratified by arm."
)
_AXES_LEFT, _AXES_WIDTH, _HEIGHT = 1.35, 6.9, 3.4


def survival_drawings(results: Results) -> Iterator[Drawing]:
    for cohort, model, steps in by_model(results, results.read("kaplan_meier")):
        kind = steps["kind"][0]
        test = results.corrected("log_rank").filter(cohort=cohort, model=model, kind=kind)
        patients = patients_name(cohort, kind)
        source = _BUNDLE if results.study.bundle else _SOURCES[kind]
        yield drawing(
            results,
            partial(
                draw_survival,
                steps.select(_COLUMNS).sort("risk_group", "time_days"),
                test.select("p", "hazard_ratio", "low", "high"),
                endpoint_name(results),
            ),
            name=f"kaplan_meier_{patients}_{model}",
            title=f"Risk groups in {patients}: {model_name(model)}",
            subtitle=f"{endpoint_name(results)}, {KINDS[kind]}",
            caption="Kaplan-Meier curves with 95% bands; ticks are censored patients. High risk "
            f"is a score above the training median. {source} The hazard ratio is not "
            "adjusted, and the curves are uncertain where few remain at risk.",
        )


def draw_survival(
    steps: pl.DataFrame, test: pl.DataFrame, endpoint: str, *, heading: Heading
) -> Figure:
    sheet = Sheet(heading)
    sheet.y += 0.05
    curves = {
        name: steps.filter(risk_group=name) for name in _GROUPS if name in steps["risk_group"]
    }
    axes = sheet.axes(_AXES_LEFT, _AXES_WIDTH, _HEIGHT)
    for name, curve in curves.items():
        plot_curve(axes, curve, _GROUPS[name][1])
    years = survival_axes(axes, steps["time_days"], 12)
    axes.set_ylabel(shortened(endpoint, _HEIGHT))
    _summarise(sheet, curves, test)

    sheet.y += _HEIGHT + BELOW_AXES
    sheet.text(LEFT, sheet.y, "Number at risk", bold=True)
    places = sheet.place_of(axes, [(year, 0) for year in years])[:, 0]
    for name, curve in curves.items():
        label, colour = _GROUPS[name]
        sheet.y += 0.22
        sheet.text(LEFT, sheet.y, label, colour=colour, bold=True)
        for x, patients in zip(places, at_risk(curve, years), strict=True):
            sheet.text(x, sheet.y, count(patients), ha="center")
    sheet.y += 0.12
    return sheet.finish()


def survival_axes(axes: Axes, days: pl.Series, most_ticks: int) -> list[float]:
    """Percentages against years. Gives the years that have a tick."""
    from matplotlib.ticker import MaxNLocator

    last = max(days.to_numpy().max(), 1) / _YEAR
    ticks = MaxNLocator(most_ticks, steps=[1, 2, 5, 10]).tick_values(0, last)
    years = [float(tick) for tick in ticks if tick <= last]
    axes.set_xticks(years, [f"{year:g}" for year in years])
    axes.set(xlim=(0, 1.02 * last), ylim=(0, 1.02), xlabel="Years of follow-up")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(axis="y")
    return years


def at_risk(curve: pl.DataFrame, years: Sequence[float]) -> list[int]:
    following = np.searchsorted(curve["time_days"].to_numpy(), np.multiply(years, _YEAR))
    return [int(n) for n in np.r_[curve["n_at_risk"].to_numpy(), 0][following]]


def plot_curve(axes: Axes, curve: pl.DataFrame, colour: str, has_band: bool = True) -> None:
    years = np.r_[0, curve["time_days"].to_numpy() / _YEAR]
    survival, low, high = (
        np.r_[1, curve[name].fill_null(curve["survival"]).to_numpy()]
        for name in ("survival", "low", "high")
    )
    if has_band:
        axes.fill_between(years, low, high, step="post", color=colour, alpha=0.15, lw=0)
    axes.step(years, survival, where="post", color=colour)
    is_censored = np.r_[0, curve["n_censored"].to_numpy()] > 0
    axes.plot(years[is_censored], survival[is_censored], **dot(colour, "|"))


def _summarise(sheet: Sheet, curves: dict[str, pl.DataFrame], test: pl.DataFrame) -> None:
    """Beside the axes, since curves can pass through any part of them."""
    x, y = _AXES_LEFT + _AXES_WIDTH + 0.35, sheet.y + 0.1
    entries = []
    for name, curve in curves.items():
        patients, events = curve["n_at_risk"][0], int(curve["n_events"].sum())
        entries.append(
            (*_GROUPS[name], f"{counted(patients, 'patient')}, {counted(events, 'event')}")
        )
    if test.is_empty():
        reason = "only one risk group" if len(curves) < 2 else "too few comparable events"
        entries.append(("No log-rank test", MUTED, reason))
    else:
        p, *ratio = test.row(0)
        entries.append(("Log-rank test", MUTED, f"p {'= ' * (p >= 0.001)}{p_value(p)}"))
        entries.append(("Hazard ratio (95% CI)", MUTED, with_interval(*ratio)))
    for at, (label, colour, value) in enumerate(entries):
        sheet.text(x, y + 0.6 * at, label, colour=colour, bold=True)
        sheet.text(x, y + 0.6 * at + 0.21, value, room=RIGHT - x)
