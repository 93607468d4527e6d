"""The HPCs laid out in the plane: tiles by UMAP, and whole HPCs by PAGA."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hpc_assets.report.figures import colours
from hpc_assets.report.figures.fonts import NORMAL, SMALL, width_of
from hpc_assets.report.figures.labels import free_places
from hpc_assets.report.figures.listing import drawing
from hpc_assets.report.figures.numbers import counted
from hpc_assets.report.figures.sheet import LEFT, RIGHT, WIDTH, Floats, Heading, Sheet, Style, dot
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UMAP_HEIGHT = 7.2
_WIDEST_NODE = 0.6
_LEAST_CONNECTIVITY = 0.05


def umap_drawings(results: Results) -> Iterator[Drawing]:
    tiles = results.read("umap").select("hpc", "umap_1", "umap_2").drop_nulls()
    if not tiles.is_empty():
        yield drawing(
            results,
            partial(draw_umap, tiles),
            name="umap",
            title="UMAP of the tiles",
            subtitle=f"{counted(len(tiles), 'tile')} in {counted(tiles['hpc'].n_unique(), 'HPC')}",
            caption="Each dot is a tile, coloured by its HPC. Each number lies at its HPC's "
            "median, or is joined to it by a line. Near tiles look alike to the encoder, but the "
            "distances between islands, and their sizes, mean little.",
        )


def draw_umap(tiles: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet = Sheet(heading)
    width = RIGHT - LEFT
    axes = sheet.axes(LEFT, width, _UMAP_HEIGHT, bare=True)
    # Shuffled, so that no HPC or slide lies on top of all the others.
    tiles = tiles[np.random.default_rng(0).permutation(len(tiles))]
    xy, hpcs = tiles["umap_1", "umap_2"].to_numpy(), tiles["hpc"].to_numpy()
    palette = np.array(
        [list(bytes.fromhex(colours.hpc_colour(n)[1:])) for n in range(hpcs.max() + 1)]
    )
    area = np.clip(50_000 / len(tiles), 1, 30)
    axes.scatter(xy[:, 0], xy[:, 1], area, palette[hpcs] / 255, linewidths=0, rasterized=True)
    middle, reach = (xy.min(axis=0) + xy.max(axis=0)) / 2, 0.54 * np.maximum(np.ptp(xy, axis=0), 1)
    axes.set(xlim=middle[0] + reach[0] * np.r_[-1, 1], ylim=middle[1] + reach[1] * np.r_[-1, 1])

    medians = tiles.group_by("hpc").median().sort("hpc")
    points = sheet.place_of(axes, medians["umap_1", "umap_2"].to_numpy())
    sizes = np.array([(width_of(str(n), 8, bold=True) + 0.09, 0.2) for n in medians["hpc"]])
    places = free_places(points, sizes, sheet.box_of(axes))
    sheet.lines(list(np.stack([points, places], axis=1)), colours.INK)
    for hpc, (x, y) in zip(medians["hpc"], places, strict=True):
        label = sheet.text(x, y, str(hpc), size=8, ha="center", bold=True)
        edge = colours.hpc_colour(hpc)
        label.set_bbox({"boxstyle": "round,pad=0.17", "fc": "#ffffffdd", "ec": edge, "lw": 1.1})
    sheet.y += _UMAP_HEIGHT + 0.25
    x, y = LEFT + 0.2, sheet.y - 0.2
    sheet.lines([[(x, y - 0.6), (x, y), (x + 0.6, y)]], width=0.8)
    sheet.text(x + 0.3, y + 0.11, "UMAP 1", size=SMALL, ha="center", colour=colours.MUTED)
    sheet.text(
        x - 0.1, y - 0.3, "UMAP 2", size=SMALL, ha="center", colour=colours.MUTED, upright=True
    )
    return sheet.finish()


def paga_drawings(results: Results) -> Iterator[Drawing]:
    nodes = results.read("super_clusters").select("hpc", "super_cluster", "n_tiles", "x", "y")
    edges = results.read("paga").select("hpc", "other_hpc", "connectivity")
    if not nodes.is_empty():
        strong = edges.filter(pl.col("connectivity") >= _LEAST_CONNECTIVITY)
        groups = counted(nodes["super_cluster"].n_unique(), "super-cluster")
        yield drawing(
            results,
            partial(draw_paga, nodes.sort("hpc"), strong.sort("connectivity", "hpc", "other_hpc")),
            name="paga",
            title="How the HPCs adjoin (PAGA)",
            subtitle=f"{counted(len(nodes), 'HPC')} in {groups}",
            caption="Each disc is an HPC, larger with more tiles. A thicker line joins HPCs whose "
            f"tiles are more often neighbours; connectivities under {_LEAST_CONNECTIVITY} are not "
            "drawn. The colours are super-clusters, proposed from these lines and reviewed by "
            "no one.",
        )


def draw_paga(nodes: pl.DataFrame, edges: pl.DataFrame, *, heading: Heading) -> Figure:
    from matplotlib.collections import LineCollection

    sheet = Sheet(heading)
    groups = nodes["super_cluster"].unique().sort()
    fills = {group: colours.super_cluster_colour(group) for group in groups}
    sheet.key([(colours.super_cluster_name(n), dot(fills[n], size=10)) for n in groups])
    if not edges.is_empty():
        sheet.key([(f"Connectivity {value:g}", _edge(value)) for value in (0.1, 0.5, 1)])
    places = _node_places(sheet, nodes["x", "y"].to_numpy())
    at = dict(zip(nodes["hpc"], places, strict=True))
    styles = [_edge(value) for value in edges["connectivity"]]
    lines = LineCollection(
        [[at[one], at[other]] for one, other in edges["hpc", "other_hpc"].rows()],
        colors=[style["color"] for style in styles],
        linewidths=[style["lw"] for style in styles],
        transform=sheet.inches,
    )
    sheet.figure.add_artist(lines)
    gaps = np.linalg.norm(places[:, None] - places, axis=2)[np.triu_indices(len(places), 1)]
    widest, tiles = 0.96 * gaps.min(initial=_WIDEST_NODE), nodes["n_tiles"].to_numpy()
    diameters = widest * (0.62 + 0.38 * np.sqrt(tiles / tiles.max()))
    for (hpc, group), diameter in zip(nodes["hpc", "super_cluster"].rows(), diameters, strict=True):
        x, y = at[hpc]
        sheet.plot(x, y, {**dot(fills[group], size=72 * diameter), "mec": "white", "zorder": 3})
        ink, size = colours.ink_on(fills[group]), NORMAL if widest > 0.4 else SMALL
        sheet.text(x, y, str(hpc), size=size, ha="center", colour=ink, bold=True)
    return sheet.finish()


def _node_places(sheet: Sheet, xy: Floats) -> Floats:
    """Stretches the unit square, more for more HPCs, so that its least spacing fits a number."""
    height = min(1.05 * np.sqrt(len(xy)), 7.6)
    scale = np.array([min(1.3 * height, RIGHT - LEFT - _WIDEST_NODE), height])
    offsets = np.c_[xy[:, 0] - xy[:, 0].min(), xy[:, 1].max() - xy[:, 1]] * scale
    across, down = offsets.max(axis=0)
    corner = np.array([(WIDTH - across) / 2, sheet.y + _WIDEST_NODE / 2 + 0.05])
    sheet.y += down + _WIDEST_NODE + 0.1
    return np.asarray(corner + offsets, dtype=np.float64)


def _edge(connectivity: float) -> Style:
    return {"color": (0.2, 0.23, 0.26, 0.2 + 0.45 * connectivity), "lw": 0.4 + 2.8 * connectivity}
