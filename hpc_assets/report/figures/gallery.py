"""A few tiles of every HPC."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.colours import hpc_colour
from hpc_assets.report.figures.listing import by_cohort, drawing, hpc_name
from hpc_assets.report.figures.sheet import Heading, Sheet
from hpc_assets.report.figures.strips import (
    TAB_ROOM,
    TAB_SIZE,
    TILES_PER_STRIP,
    draw_strips,
    first_tiles,
)
from hpc_assets.report.results import Drawing, Results, TileSource

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def gallery_drawings(results: Results) -> Iterator[Drawing]:
    """Of the first cohort only, as each takes megabytes. The UI gives one cohort at a time."""
    for cohort, rows in list(by_cohort(results, results.read("hpc_gallery")))[:1]:
        yield drawing(
            results,
            partial(draw_gallery, first_tiles(rows, "hpc"), results.tiles, results.labels),
            name=f"hpc_gallery_{cohort}",
            title=f"Tiles of each HPC in {cohort}",
            caption=f"Up to {TILES_PER_STRIP} random tiles of each HPC, from different patients "
            "as far as possible, before stain normalisation. So few tiles give an impression, "
            "not the HPC's whole range.",
        )


def draw_gallery(
    rows: pl.DataFrame, tiles: TileSource, labels: Mapping[int, str], *, heading: Heading
) -> Figure:
    sheet = Sheet(heading)
    tabs = {
        hpc: (hpc_name(hpc, labels, TAB_ROOM, TAB_SIZE, bold=True), hpc_colour(hpc))
        for hpc in rows["strip"]
    }
    draw_strips(sheet, rows, tiles, tabs)
    return sheet.finish()
