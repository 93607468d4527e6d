"""What the further models learnt, and what each nested fold chose."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hpc_assets.report.figures.colours import BLUE, MUTED, RED
from hpc_assets.report.figures.forest import Row, forest
from hpc_assets.report.figures.labels import number_columns
from hpc_assets.report.figures.listing import by_model, drawing, in_order, model_name
from hpc_assets.report.figures.numbers import MISSING, number
from hpc_assets.report.figures.scales import model_dots
from hpc_assets.report.figures.sheet import RIGHT, Heading, Sheet, dot
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BETA = "Log hazard ratio per SD"
_RIDGE_CAPTION = (
    "Ridge Cox coefficients, per standard deviation of each term. Above 0, more of it goes with "
    "earlier events. They are shrunk towards 0, so they have no intervals or p-values."
)
_MOST_TERMS = 60


def baseline_drawings(results: Results) -> Iterator[Drawing]:
    for cohort, model, terms in by_model(results, results.read("baseline_terms")):
        terms = terms.sort("covariate", "hpc", "level").with_columns(
            level=pl.coalesce("level", pl.col("hpc").cast(pl.String))
        )
        largest = terms.filter(pl.col("beta").abs().rank("ordinal", descending=True) <= _MOST_TERMS)
        cut = f" Only the {_MOST_TERMS} largest of {len(terms)} are shown."
        yield drawing(
            results,
            partial(draw_baseline, largest.select("covariate", "level", "beta")),
            name=f"coefficients_{cohort}_{model}",
            title=f"Coefficients in {cohort}: {model_name(model)}",
            caption=_RIDGE_CAPTION + (cut if len(largest) < len(terms) else ""),
        )


def draw_baseline(terms: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet = Sheet(heading)
    rows = [
        Row(
            ("" if at else covariate, level or ""),
            (number(beta, 3),),
            beta,
            min(beta, 0),
            max(beta, 0),
            style=dot(RED if beta > 0 else BLUE),
        )
        for part in terms.partition_by("covariate")
        for at, (covariate, level, beta) in enumerate(part.rows())
    ]
    forest(sheet, Row(("Covariate", "Level"), ("Coefficient",)), rows, axis=_BETA, null=0)
    return sheet.finish()


def arm_drawings(results: Results) -> Iterator[Drawing]:
    for cohort, model, terms in by_model(results, results.read("arm_terms")):
        yield drawing(
            results,
            partial(draw_hpc_coefficients, terms.select("hpc", "beta").sort("beta", "hpc")),
            name=f"coefficients_{cohort}_{model}",
            title=f"Coefficients in {cohort}: {model_name(model)}",
            caption=_RIDGE_CAPTION,
        )


def draw_hpc_coefficients(terms: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet = Sheet(heading)
    sheet.key([("Favourable", dot(BLUE, "s")), ("Adverse", dot(RED, "s"))])
    left, width, betas = 1.0, RIGHT - 1.0, terms["beta"].to_numpy()
    axes = sheet.axes(left, width, 2.8)
    axes.bar(np.arange(len(betas)), betas, color=[RED if beta > 0 else BLUE for beta in betas])
    axes.axhline(0, color=MUTED, lw=0.7)
    axes.set(xlim=(-0.5, len(betas) - 0.5), xticks=[], ylabel=_BETA)
    axes.grid(axis="y")
    sheet.y += 2.8
    number_columns(sheet, left, width, terms["hpc"].to_list(), title="HPC")
    return sheet.finish()


def choice_drawings(results: Results) -> Iterator[Drawing]:
    choices = results.read("nested_choices").sort(pl.col("held_out_fold").str.zfill(3))
    if not choices.is_empty():
        columns = ("cohort", "model", "held_out_fold", "resolution", "alpha")
        yield drawing(
            results,
            partial(draw_choices, in_order(results, choices).select(columns)),
            name="nested_choices",
            title="What the inner cross-validation chose",
            caption="Each fold's resolution, and the penalty chosen without it. Choices that "
            "differ much between folds mean that the data favour no one setting.",
        )


def draw_choices(choices: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet, dots = Sheet(heading), model_dots(choices["model"])
    rows = [
        Row(
            ("", "") if at else (model_name(model), cohort),
            (fold, MISSING if resolution is None else f"{resolution:g}", f"{alpha:.3g}"),
            alpha,
            style=dots[model],
        )
        for part in choices.partition_by("cohort", "model")
        for at, (cohort, model, fold, resolution, alpha) in enumerate(part.rows())
    ]
    header = Row(("Model", "Cohort"), ("Held-out fold", "Resolution", "Alpha"))
    forest(sheet, header, rows, axis="Ridge penalty, alpha", null=None, log=True, farthest=1e12)
    return sheet.finish()
