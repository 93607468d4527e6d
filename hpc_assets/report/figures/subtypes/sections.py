"""The scores of each patient's first section against those of their second."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.colours import subtype_colours
from hpc_assets.report.figures.fonts import LARGE, shortened
from hpc_assets.report.figures.listing import by_cohort, drawing
from hpc_assets.report.figures.numbers import counted, number, with_interval
from hpc_assets.report.figures.sheet import Heading, Sheet, dashed
from hpc_assets.report.figures.subtypes.accuracy_names import classes_of
from hpc_assets.report.results import Drawing, Results
from hpc_assets.subtypes.agreement import section_pairs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def section_drawings(results: Results) -> Iterator[Drawing]:
    for cohort, rows in by_cohort(results, results.read("subtype_agreement")):
        calls = results.read("subtype_calls").filter(cohort=cohort)
        pairs = section_pairs(calls, results.read("subtype_scores"))
        correlations = results.read("subtype_score_agreement").filter(cohort=cohort)
        patients, equal, *kappa = rows["n_patients", "equal_share", "kappa", "low", "high"].row(0)
        yield drawing(
            results,
            partial(
                draw_sections,
                pairs.select("subtype", "score", "second_score"),
                classes_of(results),
                dict(correlations["subtype", "correlation"].rows()),
            ),
            name=f"subtype_sections_{cohort}",
            title=f"First against second section in {cohort}",
            subtitle=f"{counted(patients, 'patient')}; equal calls in {equal:.0%}; "
            f"kappa {with_interval(*kappa)}",
            caption="Each dot is a patient with two slides, placed by the class's share of the "
            "tiles in each. On the diagonal they agree. r is Pearson's correlation.",
        )


def draw_sections(
    pairs: pl.DataFrame,
    classes: Sequence[str],
    correlations: Mapping[str, float | None],
    *,
    heading: Heading,
) -> Figure:
    sheet, colours = Sheet(heading), subtype_colours(classes)
    names = (shortened(name, 1.0, LARGE, bold=True) for name in classes)
    titles = [
        f"{a}, r = {number(correlations.get(b))}" for a, b in zip(names, classes, strict=True)
    ]
    for axes, name in zip(sheet.panels(titles, 1.8, 4), classes, strict=True):
        x, y = pairs.filter(subtype=name)["score", "second_score"]
        axes.plot([0, 1], [0, 1], **dashed())
        size = 18 if len(x) < 200 else 7
        axes.scatter(x, y, size, colours[name], alpha=0.7, lw=0, rasterized=True)
        axes.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        axes.set(xlabel="First section", ylabel="Second section")
    return sheet.finish()
