"""Kaplan-Meier curves by label and by call, side by side, with their pairwise tests."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from math import comb
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.colours import FAINT, MUTED, subtype_colours
from hpc_assets.report.figures.fonts import SMALL, shortened, width_of
from hpc_assets.report.figures.kaplan_meier import at_risk, plot_curve, survival_axes
from hpc_assets.report.figures.listing import drawing, endpoint_name, in_order
from hpc_assets.report.figures.numbers import count, counted, p_value, with_interval
from hpc_assets.report.figures.sheet import Heading, Sheet, dot
from hpc_assets.report.results import Drawing, Results
from hpc_assets.subtypes.groupings import GROUPINGS, SECTIONS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CURVE = ("time_days", "n_at_risk", "n_events", "n_censored", "survival", "low", "high")
_TEST = ("subtype", "versus", "hazard_ratio", "low", "high", "p")
_HEIGHT, _LINE = 2.1, 0.16
_MOST_PAIRS = 6
_MOST_BANDS = 2


def colours_of(results: Results) -> dict[str, str]:
    return subtype_colours(results.read("subtype_classes").sort("position")["subtype"].to_list())


def by_endpoint(results: Results, table: pl.DataFrame) -> Iterator[tuple[str, str, pl.DataFrame]]:
    """Cohort, endpoint and rows, with the study's endpoint first in each cohort.

    `image` is left out where it has every patient, and so repeats `image_all`.
    """
    ordered = table.sort(pl.col("endpoint") != results.study.survival.endpoint, "endpoint")
    for rows in in_order(results, ordered).partition_by("cohort", "endpoint"):
        cohort, endpoint = rows["cohort", "endpoint"].row(0)
        starts = results.read("subtype_kaplan_meier").filter(cohort=cohort, endpoint=endpoint)
        some, every = (
            starts.filter(grouping=name).select(pl.sum("n_events") + pl.sum("n_censored")).item()
            for name in ("image", "image_all")
        )
        yield cohort, endpoint, rows.filter((pl.col("grouping") != "image") | (some != every))


def survival_drawings(results: Results) -> Iterator[Drawing]:
    for cohort, endpoint, steps in by_endpoint(results, results.read("subtype_kaplan_meier")):
        tests = results.read("subtype_log_rank").filter(cohort=cohort, endpoint=endpoint)
        # A few patients with two slides are common, and their curves would show nothing.
        if not any(name in tests["grouping"] for name in SECTIONS):
            steps = steps.filter(~pl.col("grouping").is_in(list(SECTIONS)))
        yield drawing(
            results,
            partial(
                draw_survival,
                steps.select("grouping", "subtype", *_CURVE).sort(
                    "grouping", "time_days", "subtype"
                ),
                tests.select("grouping", *_TEST),
                colours_of(results),
            ),
            name=f"subtype_kaplan_meier_{cohort}_{endpoint}",
            title=f"{endpoint_name(results, endpoint)} by subtype in {cohort}",
            caption=_caption(steps),
        )


def _caption(steps: pl.DataFrame) -> str:
    classes = steps["subtype"].n_unique()
    sentences = {
        f"Kaplan-Meier curves{' with 95% bands' * (classes <= _MOST_BANDS)}; ticks are censored "
        "patients. Below each panel are the numbers at risk, and each pair's unadjusted hazard "
        "ratio (HR) and log-rank p, not corrected for the number of pairs.": True,
        f"Of over {_MOST_PAIRS} pairs, only one class's are listed.": comb(classes, 2)
        > _MOST_PAIRS,
        "The first two panels have the same patients.": "label" in steps["grouping"],
        "The sections are the first two slides, by id, of the patients who have two or more.": (
            "second_section" in steps["grouping"]
        ),
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def draw_survival(
    steps: pl.DataFrame, tests: pl.DataFrame, colours: Mapping[str, str], *, heading: Heading
) -> Figure:
    sheet = Sheet(heading)
    classes = [name for name in colours if name in steps["subtype"]]
    sheet.key([(name, {"color": colours[name], "lw": 2.5}) for name in classes])
    groupings = [name for name in GROUPINGS if name in steps["grouping"]]
    main = [name for name in groupings if name not in SECTIONS]
    lines = [groupings] if len(groupings) <= 3 else [main, groupings[len(main) :]]
    for line in lines:
        panels = sheet.panels([GROUPINGS[name] for name in line], _HEIGHT, max(len(lines[0]), 2))
        top, bottom = sheet.y, sheet.y
        for grouping, axes in zip(line, panels, strict=True):
            own, sheet.y = steps.filter(grouping=grouping), top
            curves = {name: own.filter(subtype=name) for name in classes}
            for name, curve in curves.items():
                if len(curve):
                    plot_curve(axes, curve, colours[name], has_band=len(classes) <= _MOST_BANDS)
            years = survival_axes(axes, steps["time_days"], 7)
            _numbers_at_risk(sheet, axes, curves, years, colours)
            _tests(sheet, axes, own, tests.filter(grouping=grouping), colours)
            bottom = max(bottom, sheet.y)
        sheet.y = bottom + 0.1
    return sheet.finish()


def _numbers_at_risk(
    sheet: Sheet,
    axes: Axes,
    curves: Mapping[str, pl.DataFrame],
    years: list[float],
    colours: Mapping[str, str],
) -> None:
    places = sheet.place_of(axes, [(year, 0) for year in years])[:, 0]
    left = places[0] - 0.68
    sheet.text(left, sheet.y - 0.06, "At risk", size=SMALL, colour=MUTED)
    for name, curve in curves.items():
        y = sheet.y + 0.1
        sheet.plot(left + 0.04, y, dot(colours[name], "s", size=4))
        # The key has the names that do not fit here.
        if all(width_of(other, SMALL) <= 0.42 for other in curves):
            sheet.text(left + 0.12, y, name, size=SMALL)
        for x, patients in zip(places, at_risk(curve, years), strict=True):
            sheet.text(x, y, count(patients), size=SMALL, ha="center")
        sheet.y += _LINE


def _tests(
    sheet: Sheet, axes: Axes, steps: pl.DataFrame, tests: pl.DataFrame, colours: Mapping[str, str]
) -> None:
    left, _, width, _ = sheet.box_of(axes)
    left, right = left - 0.68, left + width - 0.1
    events = int(steps["n_events"].sum())
    sizes = (
        f"{counted(events + int(steps['n_censored'].sum()), 'patient')}, {counted(events, 'event')}"
    )
    overall, pairs = tests.filter(pl.col("subtype").is_null())["p"], tests.drop_nulls("subtype")
    test = "no test"
    if len(overall):
        test = f"log-rank p {'= ' * (overall[0] >= 0.001)}{p_value(overall[0])}"
    sheet.lines([[(left, sheet.y + 0.07), (right, sheet.y + 0.07)]], FAINT)
    sheet.y += 0.2
    sheet.text(left, sheet.y, f"{sizes}; {test}", size=SMALL, bold=True)
    if pairs.is_empty():
        return
    # The reference class is `versus` in most pairs.
    pairs = pairs.sort(-pl.len().over("versus").cast(pl.Int32), "subtype")
    if len(pairs) > _MOST_PAIRS:
        pairs = pairs.filter(versus=pairs["versus"][0])
    sheet.y += _LINE + 0.02
    for x, title, side in (
        (left, "Pair", "left"),
        (right - 0.5, "HR (95% CI)", "right"),
        (right, "p", "right"),
    ):
        sheet.text(x, sheet.y, title, size=SMALL, colour=MUTED, ha=side)
    room = (right - left - 2.05) / 2
    for subtype, versus, ratio, low, high, p in pairs.select(_TEST).rows():
        sheet.y += _LINE
        sheet.plot(left + 0.04, sheet.y, dot(colours[subtype], "s", size=4))
        sheet.plot(left + 0.13, sheet.y, dot(colours[versus], "s", size=4))
        names = " / ".join(shortened(name, room, SMALL) for name in (subtype, versus))
        sheet.text(left + 0.22, sheet.y, names, size=SMALL)
        sheet.text(right - 0.5, sheet.y, with_interval(ratio, low, high), size=SMALL, ha="right")
        sheet.text(right, sheet.y, p_value(p), size=SMALL, ha="right")
    sheet.y += 0.08
