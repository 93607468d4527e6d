"""Each cohort's slides by status, as the folder has them now."""

from collections import Counter
from dataclasses import dataclass, field

import polars as pl

from hpc_assets.errors import StudyError
from hpc_assets.lake.catalog import published
from hpc_assets.lake.causes import RowChanges
from hpc_assets.lake.commit import Address, Commit
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.plan import Plan, Verdict
from hpc_assets.lake.rehearsal import Stage
from hpc_assets.lake.schema import Table
from hpc_assets.pipeline.drift.tables import SLIDE_DRIFT
from hpc_assets.pipeline.images.tiles import SLIDE_TILING, TILES
from hpc_assets.pipeline.inputs.cohort_files import (
    slide_ids,
)
from hpc_assets.pipeline.inputs.intake import SLIDES

STATUSES = ("done", "pending", "empty", "quarantined", "excluded")


@dataclass
class SlideCounts:
    cohort: str
    by_status: dict[str, int] = field(default_factory=lambda: dict.fromkeys(STATUSES, 0))
    since_served: RowChanges | None = None
    """Against the slides that the catalog's results come from."""
    unusual: list[str] = field(default_factory=list)
    error: str | None = None
    """With one, the counts are those of the last run."""


def count_slides(stage: Stage, graph: Graph, plan: Plan, cohort: str) -> SlideCounts:
    def rows(table: Table, commit: Commit | None) -> pl.DataFrame:
        return stage.read(table, [commit.tables[table.name]] if commit else [])

    def served(table: Table, asset: str) -> pl.DataFrame:
        return rows(table, published(stage).commits.get(str(Address(asset, cohort))))

    counts, address = SlideCounts(cohort), Address(SLIDES.name, cohort)
    forecast = plan[address]
    if forecast.verdict == Verdict.fails:
        counts.error = forecast.causes[0].subject
    try:
        if (known := forecast.commit or stage.head(address)) is None:
            # A cohort that was never read is only listed, since hashing it may take hours.
            ids = slide_ids(graph.study.cohorts[cohort])
            counts.by_status["pending"], counts.since_served = len(ids), RowChanges(len(ids), 0, 0)
            return counts
        slides = rows(SLIDES, known)
        counts.by_status |= Counter(_statuses(slides, served(SLIDE_TILING, TILES.name)))
        if not counts.error:
            counts.since_served = RowChanges.between(SLIDES, served(SLIDES, SLIDES.name), slides)
        flagged = served(SLIDE_DRIFT, SLIDE_DRIFT.name).filter("is_unusual")
        counts.unusual = flagged.sort("batch", "slide_id", descending=[True, False])[
            "slide_id"
        ].to_list()
    except StudyError as error:
        counts.error = counts.error or str(error)
    return counts


def _statuses(slides: pl.DataFrame, tiling: pl.DataFrame) -> pl.Series:
    tiled = tiling.select("slide_id", "sha256", "mpp", status=pl.lit("pending"), tiled="status")
    joined = slides.join(tiled, on=["slide_id", "sha256", "mpp", "status"], how="left")
    return joined.select(pl.coalesce("tiled", "status")).to_series()
