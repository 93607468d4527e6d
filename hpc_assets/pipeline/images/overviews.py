"""Overviews for slides that were tiled without one, or have lost it."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hpc_assets.lake.files import write_atomically
from hpc_assets.lake.packs import OVERVIEW, Pack
from hpc_assets.lake.step import Work
from hpc_assets.pipeline.inputs.slide_files import STILL_CHANGING, lost_reason, read_slide_files
from hpc_assets.pipeline.spreading import map_slides
from hpc_assets.slides.files import stamp
from hpc_assets.slides.header import BadSlideError
from hpc_assets.slides.tiling import Tiler
from hpc_assets.study.settings import Tiling
from hpc_assets.workers import Lost


@dataclass(frozen=True)
class _Job:
    path: Path
    stamp: list[int]
    mpp: float
    settings: Tiling
    pack: Pack
    has_unreadable: bool


def restore_overviews(work: Work, tiling: pl.DataFrame) -> dict[str, str]:
    """For rows of `slide_tiling`. Returns why, by pack, for those that still have none."""
    columns = tiling.select("pack", "sha256", "mpp", "n_unreadable")
    lacking = [
        (pack, sha256, mpp, unreadable)
        for key, sha256, mpp, unreadable in columns.rows()
        if not (pack := Pack(work.lake.root, key)).path(OVERVIEW).exists()
    ]
    if not lacking:
        return {}
    located = {file.sha256: (path, file.stamp) for path, file in read_slide_files(work).items()}
    faults = {pack.key: STILL_CHANGING for pack, sha256, *_ in lacking if sha256 not in located}
    jobs = [
        _Job(*located[sha256], mpp, work.study.tiling, pack, bool(unreadable))
        for pack, sha256, mpp, unreadable in lacking
        if sha256 in located
    ]
    for job, fault in map_slides(work, "Reading overviews", _restore, jobs, lambda job: job.path):
        if fault:
            faults[job.pack.key] = lost_reason(fault) if isinstance(fault, Lost) else fault
    return faults


def _restore(job: _Job) -> str | None:
    try:
        tiler = Tiler(job.path, job.mpp, job.settings, draws=True)
        if job.has_unreadable:
            # Only their number is stored, so they have to be found again.
            deque(tiler, maxlen=0)
        else:
            index = job.pack.index()
            tiler.overview_of(index["tile_id"].to_list() if index.height else [])
    except BadSlideError as error:
        return str(error)
    if not job.path.exists() or stamp(job.path) != job.stamp:
        return STILL_CHANGING
    write_atomically(job.pack.path(OVERVIEW), tiler.overview.to_bytes())
    return None
