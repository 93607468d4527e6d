"""Each subtype's hazard ratio by label and by call, alone and adjusted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.forest import Row, forest
from hpc_assets.report.figures.listing import drawing, endpoint_name
from hpc_assets.report.figures.numbers import MISSING, p_value, with_interval
from hpc_assets.report.figures.sheet import Heading, Sheet, dot
from hpc_assets.report.figures.subtypes.survival import by_endpoint, colours_of, survival_drawings
from hpc_assets.report.results import Drawing, Results
from hpc_assets.subtypes.groupings import GROUPINGS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ESTIMATE = ("hazard_ratio", "low", "high", "p")


def curve_and_hazard_drawings(results: Results) -> Iterator[Drawing]:
    yield from survival_drawings(results)
    yield from hazard_drawings(results)


def hazard_drawings(results: Results) -> Iterator[Drawing]:
    """Each cohort's first endpoint. The report's tables have them all."""
    drawn = set()
    for cohort, endpoint, terms in by_endpoint(results, results.read("subtype_hazard_ratios")):
        if cohort in drawn:
            continue
        drawn.add(cohort)
        reference = terms["reference"][0]
        others = terms.filter(pl.col("subtype") != reference)
        yield drawing(
            results,
            partial(
                draw_hazards,
                others.select("subtype", "grouping", "is_adjusted", *_ESTIMATE).sort(pl.all()),
                colours_of(results),
            ),
            name=f"subtype_hazard_ratios_{cohort}_{endpoint}",
            title=f"Hazard ratios of the subtypes in {cohort}",
            subtitle=f"{endpoint_name(results, endpoint)}, against {reference}",
            caption="Cox models of the subtype alone, and adjusted for the clinical covariates on "
            "patients with all of them known. Right of 1, events come sooner than in the reference "
            "class. Hollow marks are the labels', and an arrow marks an interval that runs off the "
            "axis.",
        )


def draw_hazards(terms: pl.DataFrame, colours: Mapping[str, str], *, heading: Heading) -> Figure:
    sheet, rows = Sheet(heading), []
    models = [False, True] if terms["is_adjusted"].any() else [False]
    found = {row[:3]: row[3:] for row in terms.rows()}
    for subtype in (name for name in colours if name in terms["subtype"]):
        rows.append(Row((subtype,), is_heading=True))
        for grouping, name in GROUPINGS.items():
            estimates = [found.get((subtype, grouping, model)) for model in models]
            if not any(estimates):
                continue
            numbers = [
                text
                for each in estimates
                for text in (
                    (with_interval(*each[:3]), p_value(each[3])) if each else [MISSING] * 2
                )
            ]
            ratio, low, high, _ = estimates[-1] or [None] * 4
            style = dot(colours[subtype], "s", hollow=grouping == "label")
            rows.append(Row((name,), numbers, ratio, low, high, style))
    titles = ("Alone: HR (95% CI)", "p", "Adjusted: HR (95% CI)", "p")
    axis = f"{'Adjusted hazard' if models[-1] else 'Hazard'} ratio (log scale)"
    forest(sheet, Row(("Subtype",), titles[: 2 * len(models)]), rows, axis=axis, null=1, log=True)
    return sheet.finish()
