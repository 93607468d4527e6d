"""Tiling each slide into a pack of pixels, once for each content and set of settings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import polars as pl
from pydantic import BaseModel

from hpc_assets.lake.files import digest, write_atomically
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.step import Work, settings_of
from hpc_assets.lake.store import read_record
from hpc_assets.pipeline.inputs.slide_files import STILL_CHANGING, lost_reason, read_slide_files
from hpc_assets.pipeline.spreading import map_slides
from hpc_assets.slides.files import stamp
from hpc_assets.slides.header import BadSlideError
from hpc_assets.slides.quality import blur_score, pen_score
from hpc_assets.slides.regions import Region
from hpc_assets.slides.stain import Pixels, measure_colour
from hpc_assets.slides.tiling import Tiler
from hpc_assets.study.settings import Tiling
from hpc_assets.workers import Lost

VERSION = 1
PIXEL_SETTINGS = tuple(f"tiling.{n}" for n in Tiling.model_fields if not n.startswith("stain"))


class Tiled(BaseModel):
    status: str
    reason: str | None = None
    n_tiles: int | None = None
    n_unreadable: int | None = None
    level: int | None = None
    attempt: str | None = None
    """A failure stands until the file is touched or the time limit changes."""


@dataclass(frozen=True)
class Cut:
    """How one slide is cut."""

    settings: Tiling
    recipe: object
    """All that decides the tiles, but for the slide."""
    overlap: float = 0
    region: Callable[[], Region] | None = None
    """Called only if the slide has to be cut."""


@dataclass(frozen=True)
class _Job:
    path: Path
    stamp: list[int]
    mpp: float
    settings: Tiling
    overlap: float
    region: Region | None
    pack: Pack


def pack_slides(work: Work, slides: pl.DataFrame) -> pl.DataFrame:
    """In the tiles that the HPCs are made of."""
    cut = Cut(work.study.tiling, settings_of(work.study, PIXEL_SETTINGS))
    return pack_each(work, slides, [cut] * slides.height)


def pack_each(work: Work, slides: pl.DataFrame, cuts: Sequence[Cut]) -> pl.DataFrame:
    """Adds each slide's `pack` and the fields of `Tiled` to its `slide_id`, `sha256` and `mpp`."""
    limit = work.study.compute.slide_time_limit_s

    @cache
    def located() -> dict[str | None, tuple[Path, list[int]]]:
        return {file.sha256: (path, file.stamp) for path, file in read_slide_files(work).items()}

    keys, results, jobs = [], {}, []
    for (sha256, mpp), cut in zip(slides.select("sha256", "mpp").rows(), cuts, strict=True):
        pack = Pack(work.lake.root, digest(VERSION, sha256, mpp, cut.recipe))
        keys.append(pack.key)
        known = read_record(pack.path("json"), Tiled)
        if known and not known.attempt and pack.exists():
            results[pack.key] = known
        elif sha256 not in located():
            results[pack.key] = Tiled(status="pending", reason=STILL_CHANGING)
        elif known and known.attempt == digest(located()[sha256][1], limit):
            results[pack.key] = known
        else:
            region = cut.region() if cut.region else None
            jobs.append(_Job(*located()[sha256], mpp, cut.settings, cut.overlap, region, pack))
    for job, result in map_slides(work, "Tiling slides", _pack, jobs, lambda job: job.path):
        if isinstance(result, Lost):
            result = Tiled(status="quarantined", reason=lost_reason(result))
        if result.status == "quarantined":
            result.attempt = digest(job.stamp, limit)
        if result.status != "pending":
            write_atomically(job.pack.path("json"), result.model_dump_json())
        results[job.pack.key] = result

    counts = dict.fromkeys(("n_tiles", "n_unreadable", "level"), pl.Int64)
    outcome = pl.DataFrame(
        [results[key].model_dump(exclude={"attempt"}) | {"pack": key} for key in keys],
        schema=dict.fromkeys(("status", "reason", "pack"), pl.String) | counts,
    )
    return slides.select("slide_id", "sha256", "mpp").hstack(outcome)


def _pack(job: _Job) -> Tiled:
    # The slides are already spread over the cores.
    cv2.setNumThreads(1)
    try:
        tiler = Tiler(job.path, job.mpp, job.settings, job.overlap, job.region)
        count = job.pack.write(_measured(tiler), job.settings.jpeg_quality)
    except BadSlideError as error:
        result = Tiled(status="quarantined", reason=str(error))
    else:
        result = Tiled(
            status="done", n_tiles=count, n_unreadable=tiler.unreadable, level=tiler.level
        )
        if not count:
            result.status, result.reason = "empty", _why_empty(tiler, job)
    if job.path.exists() and stamp(job.path) == job.stamp:
        return result
    job.pack.path("jpegs").unlink(missing_ok=True)
    return Tiled(status="pending", reason=STILL_CHANGING)


def _measured(tiler: Tiler) -> Iterator[tuple[dict[str, Any], Pixels]]:
    for tile in tiler:
        colour = measure_colour(tile.pixels)
        row = {
            "tile_id": tile.tile_id,
            "grid_row": tile.row,
            "grid_column": tile.column,
            "x": tile.x,
            "y": tile.y,
            "size": tile.size,
            "background": tile.background,
            "blur": blur_score(tile.pixels),
            "pen": pen_score(tile.pixels),
            "lab_mean": colour.mean.tolist(),
            "lab_sd": colour.sd.tolist(),
        }
        yield row, tile.pixels


def _why_empty(tiler: Tiler, job: _Job) -> str:
    if not (tiler.grid.rows and tiler.grid.columns):
        return "The slide is smaller than one tile. Check that it is the whole scan."
    if job.region and not job.region.covers(tiler.grid).any():
        return (
            f"No tile is at least {job.region.min_inside:.0%} inside the region. Check the region, "
            "or lower subtyping.mpp or subtyping.min_inside."
        )
    return (
        f"No tile is at least {1 - job.settings.max_background:.0%} stained tissue. Check that "
        "it is a brightfield scan; for faint tissue, raise tiling.background_luma."
    )
