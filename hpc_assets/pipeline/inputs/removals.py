"""Slides that have left a cohort's folder. Many at once are more likely a lost disk."""

import os

import polars as pl

from hpc_assets.errors import StudyError
from hpc_assets.inputs.spelling import listed
from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Work
from hpc_assets.progress import log


def account_for_removals(work: Work, table: Table, now: pl.DataFrame) -> None:
    """A slide that was renamed, moved or replaced is not removed."""
    if work.previous is None or not work.lake.is_intact(work.previous):
        return
    folder = work.study.cohorts[work.cohort].folder
    before = work.lake.read(table, [work.previous.tables[table.name]])
    unlisted = before.join(now, on="slide_id", how="anti").join(now, on="sha256", how="anti")
    gone = [path for path in unlisted["path"] if not os.path.lexists(folder / path)]
    if len(gone) > work.study.watch.max_removed:
        raise StudyError(
            f"{len(gone):,} of {before.height:,} slides have left {folder}: {listed(gone, 3)}. "
            "Their results are kept. Check that every disk is mounted or, if they were removed on "
            "purpose, use `hpc run --allow-removal`."
        )
    if gone:
        log.warning(
            f"These slides have left {folder}, and so lose their results: {listed(gone, 10)}"
        )
