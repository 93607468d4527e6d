"""The clusters of the artefact pass, and tiles of those that were dropped."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hpc_assets.report.figures.colours import BLUE, FAINT, INK, RED, SKY
from hpc_assets.report.figures.fonts import LARGE
from hpc_assets.report.figures.labels import label_points
from hpc_assets.report.figures.listing import drawing
from hpc_assets.report.figures.numbers import counted
from hpc_assets.report.figures.sheet import BELOW_AXES, LEFT, RIGHT, Heading, Sheet, dot
from hpc_assets.report.figures.strips import draw_strips, first_tiles
from hpc_assets.report.results import Drawing, Results, TileSource

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_STRIPS = 40
_WIDEST_POINTS = 15
_HEIGHT = 3.8
_DECISIONS = {
    (False, False): ("Kept automatically", BLUE, "o"),
    (True, False): ("Dropped automatically", RED, "X"),
    (False, True): ("Kept by a person", SKY, "s"),
    (True, True): ("Dropped by a person", RED, "D"),
}


def artefact_drawings(results: Results) -> Iterator[Drawing]:
    clusters = results.read("artefacts").sort("cluster")
    if clusters.is_empty():
        return
    dropped = clusters.filter("is_dropped")
    shown = dropped.sort("n_tiles", descending=True, maintain_order=True).head(_MOST_STRIPS)
    gallery = results.read("artefact_gallery").join(shown, on="cluster", how="semi")
    columns = ("cluster", "n_tiles", "blur", "pen", "fault", "is_dropped")
    scores = clusters.select(*columns, by_person=pl.col("decided_by") == "person")
    share = dropped["n_tiles"].sum() / clusters["n_tiles"].sum()  # type: ignore[operator]
    which = f"the {_MOST_STRIPS} largest" if len(dropped) > _MOST_STRIPS else "the"
    yield drawing(
        results,
        partial(draw_artefacts, scores, first_tiles(gallery, "cluster"), results.tiles),
        name="artefacts",
        title="The artefact filter",
        subtitle=f"{len(dropped)} of {counted(len(clusters), 'cluster')} dropped, "
        f"with {share:.1%} of the sampled tiles",
        caption="Each mark is a cluster of the artefact pass, not an HPC, at its tiles' median "
        "scores; its area follows their number. Clusters that were dropped, or kept despite a "
        "fault, are numbered. One with low scores may be dropped for bare background."
        + (f" Below are random tiles of {which} dropped clusters." if len(gallery) else ""),
    )


def draw_artefacts(
    clusters: pl.DataFrame, gallery: pl.DataFrame, tiles: TileSource, *, heading: Heading
) -> Figure:
    sheet = Sheet(heading)
    _scatter(sheet, clusters.drop_nulls(["blur", "pen"]))
    if not gallery.is_empty():
        sheet.text(LEFT, sheet.y + 0.1, "Dropped clusters", size=LARGE, bold=True)
        sheet.y += 0.28
        shown = clusters.filter(pl.col("cluster").is_in(gallery["strip"].to_list()))
        tabs = {}
        for cluster, fault, by_person in shown["cluster", "fault", "by_person"].rows():
            reasons = filter(None, [fault, "by a person" if by_person else None])
            tabs[cluster] = (f"Cluster {cluster}: {', '.join(reasons)}", FAINT)
        draw_strips(sheet, gallery, tiles, tabs)
    return sheet.finish()


def _scatter(sheet: Sheet, clusters: pl.DataFrame) -> None:
    sizes = _WIDEST_POINTS * (pl.col("n_tiles") / pl.col("n_tiles").max()).sqrt()
    clusters = clusters.with_columns(size=sizes.clip(3))
    parts = clusters.partition_by("is_dropped", "by_person", as_dict=True)
    present = [(parts[key], *look) for key, look in _DECISIONS.items() if key in parts]
    sheet.key([(label, dot(colour, marker, size=7)) for _, label, colour, marker in present])
    axes = sheet.axes(0.9, RIGHT - 1.05, _HEIGHT)
    for part, _, colour, marker in present:
        edge = INK if part["by_person"][0] else "white"
        look = {"c": colour, "marker": marker, "edgecolors": edge, "linewidths": 0.7, "alpha": 0.75}
        axes.scatter(part["blur"], part["pen"], part["size"] ** 2, **look)  # type: ignore[arg-type]
    inkiest = np.max(clusters["pen"].to_numpy(), initial=0.2)
    axes.set(xlabel="Blur score", ylabel="Pen score (share of pixels in ink colours)")
    axes.set(xlim=axes.get_xlim(), ylim=(-0.18 * inkiest, 1.12 * inkiest))
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= min(1.12 * inkiest, 1)])
    axes.grid()
    is_numbered = pl.col("is_dropped") | pl.col("fault").is_not_null()
    clusters = clusters.sort(~is_numbered, maintain_order=True)
    points = sheet.place_of(axes, clusters["blur", "pen"].to_numpy())
    labels = [str(cluster) for cluster in clusters.filter(is_numbered)["cluster"]]
    label_points(sheet, points, labels, sheet.box_of(axes), clusters["size"].to_numpy() / 144)
    sheet.y += _HEIGHT + BELOW_AXES
