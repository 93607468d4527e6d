"""The HPCs laid out by PAGA, with a pie of tissues for each that has been described."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hpc_assets.report.figures import colours
from hpc_assets.report.figures.fonts import NORMAL, SMALL, shortened
from hpc_assets.report.figures.listing import drawing
from hpc_assets.report.figures.numbers import counted
from hpc_assets.report.figures.pies import draw_label_list, draw_pie, tissue_key, tissue_slices
from hpc_assets.report.figures.sheet import LEFT, RIGHT, WIDTH, Floats, Heading, Sheet, Style, dot
from hpc_assets.report.results import Drawing, Results
from hpc_assets.report.super_clusters import SuperCluster, named_super_clusters, super_clusters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDEST_NODE, _WIDEST_PIE = 0.6, 0.85
_ROOM_FOR_PIES = 1.9
_LONGEST_GROUP = 2.5
_LEAST_CONNECTIVITY = 0.05


def paga_drawings(results: Results) -> Iterator[Drawing]:
    nodes = results.read("super_clusters").select("hpc", "n_tiles", "x", "y").sort("hpc")
    edges = results.read("paga").select("hpc", "other_hpc", "connectivity")
    if nodes.is_empty():
        return
    strong = edges.filter(pl.col("connectivity") >= _LEAST_CONNECTIVITY)
    strong = strong.sort("connectivity", "hpc", "other_hpc")
    groups, labels = super_clusters(results), results.labels
    yield drawing(
        results,
        partial(draw_paga, nodes, strong, groups, labels, tissue_slices(results)),
        name="paga",
        title="How the HPCs adjoin (PAGA)",
        subtitle=f"{counted(len(nodes), 'HPC')} in {counted(len(groups), 'super-cluster')}"
        + (f"; {len(labels)} described" if labels else ""),
        caption="Each disc is an HPC, larger with more tiles. A thicker line joins HPCs whose "
        f"tiles are more often neighbours; connectivities under {_LEAST_CONNECTIVITY} are not "
        f"drawn. {_colour_caption(results, len(nodes))}",
    )


def _colour_caption(results: Results, n_hpcs: int) -> str:
    if not results.labels:
        return (
            "The colours are super-clusters, proposed from these lines and reviewed by no one in "
            "this study."
        )
    if not (named := len(named_super_clusters(results))):
        source = "as proposed from these lines"
    elif named < n_hpcs:
        source = f"as assessors gave it for {counted(named, 'HPC')}, and as proposed for the rest"
    else:
        source = "as assessors gave it"
    plain = ", and a plain disc has no description" if len(results.labels) < n_hpcs else ""
    return (
        f"A pie has the tissue shares that assessors gave the HPC{plain}. The colour behind each "
        f"number is the super-cluster, {source}."
    )


def draw_paga(
    nodes: pl.DataFrame,
    edges: pl.DataFrame,
    groups: Sequence[SuperCluster],
    labels: Mapping[int, str],
    slices: pl.DataFrame,
    *,
    heading: Heading,
) -> Figure:
    sheet = Sheet(heading)
    fills = {hpc: group.colour for group in groups for hpc in group.hpcs}
    key = [(shortened(name, _LONGEST_GROUP), dot(fill, size=10)) for name, fill, _ in groups]
    if labels:
        sheet.key(tissue_key(slices), "Tissue")
    sheet.key(key, "Super-cluster" if labels else "")
    if not edges.is_empty():
        sheet.key([(f"Connectivity {value:g}", _edge(value)) for value in (0.1, 0.5, 1)])
    most, extra, least = (_WIDEST_PIE, _ROOM_FOR_PIES, 0.8) if labels else (_WIDEST_NODE, 0, 0.62)
    places = _node_places(sheet, nodes["x", "y"].to_numpy(), most, extra)
    at = dict(zip(nodes["hpc"], places, strict=True))
    _draw_edges(sheet, edges, at)
    gaps = np.linalg.norm(places[:, None] - places, axis=2)[np.triu_indices(len(places), 1)]
    widest, tiles = 0.96 * gaps.min(initial=most), nodes["n_tiles"].to_numpy()
    diameters = widest * (least + (1 - least) * np.sqrt(tiles / tiles.max()))
    size = NORMAL if widest > (0.6 if labels else 0.4) else SMALL
    for (hpc, (x, y)), diameter in zip(at.items(), diameters, strict=True):
        points = 72 * diameter
        if hpc in labels:
            draw_pie(sheet, (x, y), diameter, slices.filter(hpc=hpc))
            points = size * (0.6 + 0.7 * max(len(str(hpc)), 2))
        sheet.plot(x, y, {**dot(fills[hpc], size=points), "mec": "white", "zorder": 3})
        ink = colours.ink_on(fills[hpc])
        sheet.text(x, y, str(hpc), size=size, ha="center", colour=ink, bold=True)
    if labels:
        draw_label_list(sheet, labels, fills)
    return sheet.finish()


def _draw_edges(sheet: Sheet, edges: pl.DataFrame, at: Mapping[int, Floats]) -> None:
    from matplotlib.collections import LineCollection

    styles = [_edge(value) for value in edges["connectivity"]]
    lines = LineCollection(
        [[at[one], at[other]] for one, other in edges["hpc", "other_hpc"].rows()],
        colors=[style["color"] for style in styles],
        linewidths=[style["lw"] for style in styles],
        transform=sheet.inches,
    )
    sheet.figure.add_artist(lines)


def _node_places(sheet: Sheet, xy: Floats, node: float, extra: float) -> Floats:
    """Stretches the unit square, more for more HPCs, so that its least spacing fits a number."""
    height = min(1.05 * np.sqrt(len(xy)), 7.6) + extra
    scale = np.array([min(1.3 * height, RIGHT - LEFT - node), height])
    offsets = np.c_[xy[:, 0] - xy[:, 0].min(), xy[:, 1].max() - xy[:, 1]] * scale
    across, down = offsets.max(axis=0)
    corner = np.array([(WIDTH - across) / 2, sheet.y + node / 2 + 0.05])
    sheet.y += down + node + 0.1
    return np.asarray(corner + offsets, dtype=np.float64)


def _edge(connectivity: float) -> Style:
    return {"color": (0.2, 0.23, 0.26, 0.2 + 0.45 * connectivity), "lw": 0.4 + 2.8 * connectivity}
