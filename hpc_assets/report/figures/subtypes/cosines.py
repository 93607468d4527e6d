"""Cosine similarity between image and RNA scores, by RNA call, beside both nulls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hpc_assets.report.figures.colours import BAND, GREY, INK, MUTED, RED, subtype_colours
from hpc_assets.report.figures.fonts import width_of
from hpc_assets.report.figures.listing import by_cohort, drawing
from hpc_assets.report.figures.numbers import MISSING, count, p_value
from hpc_assets.report.figures.sheet import BELOW_AXES, LEFT, RIGHT, Heading, Sheet, dot
from hpc_assets.report.figures.subtypes.accuracy_names import classes_of
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CALLS = ("rna_call", "rna_secondary_call")
_NULLS = {"dirichlet": dot(INK, "D", hollow=True, size=5), "shuffled": dot(RED, "x")}
_MEDIAN = {**dot(INK, "|", size=14), "mew": 2}
_ROW, _MOST_ROWS = 0.27, 30
_NUMBERS = (RIGHT - 2.15, RIGHT - 1.1, RIGHT - 0.06)


def cosine_drawings(results: Results) -> Iterator[Drawing]:
    classes = classes_of(results)
    for cohort, tests in by_cohort(results, results.read("subtype_similarity")):
        for section in tests["section"].unique().sort():
            groups = _groups(tests.filter(section=section))
            slides = results.read("subtype_cosines").filter(cohort=cohort, section=section)
            slides = slides.sort("slide_id").select(*_CALLS, "cosine")
            shown = groups.sort("n_patients", descending=True, maintain_order=True).head(_MOST_ROWS)
            note = f" The {_MOST_ROWS} largest of {groups.height} groups are shown."
            which = ("first", "second")[section - 1]
            yield drawing(
                results,
                partial(draw_cosines, shown.sort(_CALLS), slides, classes),
                name=f"subtype_cosines_{section}_{cohort}",
                title=f"Image against RNA scores in {cohort}, {which} sections",
                subtitle="By the primary and secondary call of the RNA scores",
                caption="Each dot is a patient. The nulls are scores from a flat Dirichlet, and "
                "the image's own scores shuffled between the cohort's patients, which keeps how "
                "common and how pure each class is. q is that of a one-sided rank-sum test against "
                f"each null.{note * (groups.height > _MOST_ROWS)}",
            )


def _groups(tests: pl.DataFrame) -> pl.DataFrame:
    """A row for each group of patients, with both nulls in its columns."""
    of_nulls = {
        f"{column}_{null}": pl.col(column).filter(null_model=null).first()
        for null in _NULLS
        for column in ("null_median", "q")
    }
    return (
        tests.group_by(_CALLS).agg(pl.first("n_patients", "median_cosine"), **of_nulls).sort(_CALLS)
    )


def draw_cosines(
    groups: pl.DataFrame, slides: pl.DataFrame, classes: Sequence[str], *, heading: Heading
) -> Figure:
    sheet, colours = Sheet(heading), subtype_colours(classes)
    nulls = ("Median under a flat Dirichlet", "Median when shuffled between patients")
    sheet.key([("Median", _MEDIAN), *zip(nulls, _NULLS.values(), strict=True)])
    names = ["Secondary", *groups["rna_call"].drop_nulls(), *groups[_CALLS[1]].drop_nulls()]
    room = min(max(map(width_of, names)) + 0.15, 2)

    def write(y: float, labels: Sequence[str], numbers: Sequence[str], bold: bool = False) -> None:
        for at, label in enumerate(labels):
            sheet.text(LEFT + 0.06 + at * (room + 0.15), y, label, bold=bold, room=room)
        for x, text in zip(_NUMBERS, numbers, strict=True):
            sheet.text(x, y, text, ha="right", bold=bold)

    write(
        sheet.y + 0.15, ("Primary", "Secondary"), ("Patients", "q, Dirichlet", "q, shuffled"), True
    )
    top, left = sheet.y + 0.3, LEFT + 2 * room + 0.4
    sheet.lines([[(LEFT, top), (RIGHT, top)]], INK, 0.8)
    axes = sheet.axes(left, _NUMBERS[0] - 0.7 - left, groups.height * _ROW, top)
    blocks = groups["rna_call"].rle_id()
    for at, r in enumerate(groups.iter_rows(named=True)):
        first, second = r["rna_call"], r["rna_secondary_call"]
        if blocks[at] % 2:
            sheet.box(LEFT, top + at * _ROW, RIGHT - LEFT, _ROW, BAND)
        numbers = (count(r["n_patients"]), *(p_value(r[f"q_{null}"]) for null in _NULLS))
        write(top + (at + 0.5) * _ROW, (first, second or MISSING) if first else ("All",), numbers)
        is_own = (pl.col(_CALLS[0]) == pl.lit(first)) & pl.col(_CALLS[1]).eq_missing(pl.lit(second))
        own = slides.filter(is_own) if first else slides
        _scatter(axes, at, own["cosine"], colours.get(first, GREY) if first else MUTED)
        axes.plot(r["median_cosine"], at, **_MEDIAN)
        for null, style in _NULLS.items():
            axes.plot(r[f"null_median_{null}"], at, **style)
    axes.set(xlim=(-0.02, 1.02), ylim=(groups.height - 0.5, -0.5), yticks=[])
    axes.set_xlabel("Cosine similarity")
    axes.spines["left"].set_visible(False)
    sheet.y = top + groups.height * _ROW + BELOW_AXES
    return sheet.finish()


def _scatter(axes: Axes, row: int, cosines: pl.Series, colour: str) -> None:
    heights = row + np.random.default_rng(0).uniform(-0.3, 0.3, len(cosines))
    size, alpha = (14, 0.7) if len(cosines) < 100 else (6, 0.4)
    axes.scatter(cosines, heights, size, colour, alpha=alpha, lw=0, rasterized=True)
