"""The heatmap of HPCs against subtypes."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from hpc_assets.report.figures.heatmap import draw_heatmap
from hpc_assets.report.figures.listing import by_cohort, drawing
from hpc_assets.report.figures.numbers import counted
from hpc_assets.report.results import Drawing, Results

FEWEST_TILES = 10
"""An HPC or a subtype with less in all has enrichments that are mostly chance."""
_FOLD = 4
_MARKED_SHARE = 0.05


def has_enough_tiles() -> pl.Expr:
    totals = (pl.col("amount").sum().over("cohort", name) for name in ("hpc", "subtype"))
    return pl.min_horizontal(totals) >= FEWEST_TILES


def makeup_drawings(results: Results) -> Iterator[Drawing]:
    for cohort, rows in by_cohort(results, results.read("subtype_hpcs")):
        cells = rows.select(
            "hpc",
            feature="subtype",
            value=pl.when(has_enough_tiles()).then(
                pl.col("enrichment").clip(1 / _FOLD, _FOLD).log(2)
            ),
            mark_0=pl.col("share_of_subtype") >= _MARKED_SHARE,
        )
        if not cells["value"].count():
            continue
        caption = (
            "Red HPCs take up more of a subtype's tissue than of all the called tissue, and blue "
            f"ones less: 1 is twice as much, and the colours stop at {_FOLD} times. Large slides "
            "weigh more than small ones. Both axes are ordered by Ward's clustering."
        )
        if cells["value"].has_nulls():
            caption += f" An HPC or a subtype with under {FEWEST_TILES} tiles in all is grey."
        marks = [f"At least {_MARKED_SHARE:.0%} of the subtype"]
        yield drawing(
            results,
            partial(
                draw_heatmap,
                cells,
                "Enrichment (log2)",
                marks,
                pl.DataFrame(),
                results.labels,
                results.marks,
            ),
            name=f"subtype_hpcs_{cohort}",
            title=f"The HPCs of each subtype in {cohort}",
            subtitle=f"{counted(rows['hpc'].n_unique(), 'HPC')}, over "
            f"{counted(round(float(rows['amount'].sum())), 'tile')}",
            caption=caption,
        )
