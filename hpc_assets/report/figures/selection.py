"""How the resolution and the penalty were chosen."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.colours import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED
from hpc_assets.report.figures.listing import drawing
from hpc_assets.report.figures.scales import ratio_axis, spaced
from hpc_assets.report.figures.sheet import Heading, Sheet, Style, dashed, dot
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SCORES = {
    "silhouette": ("Silhouette", GREEN, "o"),
    "disruption": ("Disruption", ORANGE, "s"),
    "davies_bouldin": ("Davies-Bouldin", PURPLE, "^"),
}
_KNEE = {**dot(INK, size=12), "mfc": "none"}
_CHOICE = dashed(RED)
_SCORES_CAPTION = (
    "Three scores of cluster quality, each weighted by the share of sites present in the HPCs "
    "and averaged over the folds; higher is better. A ring marks where each peaks or levels off. "
    "Under each resolution is its mean number of HPCs."
)
_SURVIVAL_CAPTION = (
    " Beside them is the cross-validated C-index of each resolution at its highest, and of "
    "each penalty. The same folds chose the model, so these values are optimistic. A penalty that "
    "was chosen by likelihood need not have the highest C-index."
)


def resolution_drawings(results: Results) -> Iterator[Drawing]:
    scores, knees = _cluster_scores(results)
    if not scores.is_empty():
        yield drawing(
            results,
            partial(draw_selection, scores, knees, pl.DataFrame(), None, None),
            name="resolution_scores",
            title="Cluster quality at each resolution",
            caption=_SCORES_CAPTION,
        )


def selection_drawings(results: Results) -> Iterator[Drawing]:
    (scores, knees), chosen = _cluster_scores(results), results.read("chosen_model")
    if scores.is_empty() or chosen.is_empty():
        return
    resolution, alpha = chosen["resolution", "alpha"].row(0)
    grid = pl.DataFrame() if alpha is None else _candidates(results.read("model_selection"))
    penalty = "; there is no survival model" if alpha is None else f" and penalty {alpha:.3g}"
    yield drawing(
        results,
        partial(draw_selection, scores, knees, grid, resolution, alpha),
        name="model_selection",
        title="Choice of the resolution" + ("" if alpha is None else " and the penalty"),
        subtitle=f"Chosen: resolution {resolution:g}{penalty}",
        caption=_SCORES_CAPTION + ("" if grid.is_empty() else _SURVIVAL_CAPTION),
    )


def draw_selection(
    scores: pl.DataFrame,
    knees: dict[str, float],
    grid: pl.DataFrame,
    resolution: float | None,
    alpha: float | None,
    *,
    heading: Heading,
) -> Figure:
    sheet = Sheet(heading)
    key = [(name, dot(colour, marker)) for name, colour, marker in _SCORES.values()]
    key += [("Knee", _KNEE), *([] if resolution is None else [("Chosen", _CHOICE)])]
    titles = ["Cluster quality"]
    if not grid.is_empty():
        titles += ["C-index by resolution", "C-index by penalty"]
        key += [("One fold", dot(GREY, size=3)), ("Mean of folds", {"color": BLUE})]
        key += [("Other resolutions", {"color": GREY, "lw": 0.7})]
    sheet.key(key)
    panels = sheet.panels(titles, 2.7)
    sheet.y += 0.15
    _plot_scores(panels[0], scores, knees)
    if not grid.is_empty():
        _plot_c_index(panels[1], panels[2], grid, resolution)
        panels[2].axvline(alpha or 1, **_CHOICE)
    for axes in panels[:2]:
        ticks = scores[spaced(scores["resolution"].to_list(), 28 // len(titles))]
        labels = [f"{at:g}\n{n:.0f}" for at, n in ticks["resolution", "n_hpcs"].rows()]
        axes.set_xticks(ticks["resolution"], labels, size=8)
        axes.set_xlabel("Resolution, over its number of HPCs")
        if resolution is not None:
            axes.axvline(resolution, **_CHOICE)
    for axes in panels:
        axes.grid(axis="y")
    return sheet.finish()


def _cluster_scores(results: Results) -> tuple[pl.DataFrame, dict[str, float]]:
    weighted = {score: f"weighted_{score}" for score in _SCORES}
    scores = results.read("resolution_scores").select("resolution", "n_hpcs", **weighted)
    knees = results.read("resolution_knees")["score", "resolution"]
    return scores.sort("resolution"), dict(knees.rows())


def _candidates(table: pl.DataFrame) -> pl.DataFrame:
    """Those that could be chosen: they have a score in every fold that scored any."""
    scored = table.filter(pl.col("c_index").is_not_nan()).sort(
        "resolution", "alpha", "held_out_fold"
    )
    is_whole = pl.len().over("resolution", "alpha") == pl.col("held_out_fold").n_unique()
    return scored.filter(is_whole).select("resolution", "alpha", "c_index")


def _plot_scores(axes: Axes, scores: pl.DataFrame, knees: dict[str, float]) -> None:
    for score, (_, colour, marker) in _SCORES.items():
        axes.plot(scores["resolution"], scores[score].to_numpy(), color=colour, marker=marker)
        if score in knees:
            knee = scores.filter(resolution=knees[score])
            axes.plot(knee["resolution"], knee[score].to_numpy(), **_KNEE)
    axes.margins(0.07)
    axes.set_ylabel("Weighted score")


def _plot_c_index(
    by_resolution: Axes, by_alpha: Axes, grid: pl.DataFrame, chosen: float | None
) -> None:
    means = grid.group_by("resolution", "alpha", maintain_order=True).mean()
    best = means.filter(pl.int_range(pl.len()).eq(pl.col("c_index").arg_max()).over("resolution"))
    folds = grid.join(best, on=["resolution", "alpha"], how="semi", maintain_order="left")
    by_resolution.plot(folds["resolution"], folds["c_index"], **dot(GREY, size=3))
    by_resolution.plot(best["resolution"], best["c_index"], color=BLUE, marker="o")
    by_resolution.margins(0.07)
    for curve in means.partition_by("resolution"):
        style: Style = {"color": GREY, "lw": 0.7}
        if curve["resolution"][0] == chosen:
            style = {"color": BLUE, "zorder": 3}
        by_alpha.plot(curve["alpha"], curve["c_index"], marker="o" * (len(curve) == 1), **style)
    alphas = means["alpha"].to_numpy()
    ratio_axis(by_alpha, alphas.min() / 1.5, alphas.max() * 1.5)
    by_alpha.set_xlabel("Ridge penalty, alpha")
    for axes in (by_resolution, by_alpha):
        axes.set_ylabel("Cross-validated C-index")
