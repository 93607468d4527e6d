"""The tiles laid out in the plane by UMAP."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hpc_assets.report.figures import colours
from hpc_assets.report.figures.fonts import SMALL, width_of
from hpc_assets.report.figures.labels import free_places
from hpc_assets.report.figures.listing import drawing
from hpc_assets.report.figures.numbers import counted
from hpc_assets.report.figures.sheet import LEFT, RIGHT, Heading, Sheet
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UMAP_HEIGHT = 7.2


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
