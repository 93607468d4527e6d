"""Filling a pack from each slide's file, once for each content and set of settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import polars as pl
from pydantic import BaseModel

from hpc_assets.inputs.feature_kind import FeatureKind
from hpc_assets.lake.files import digest, write_atomically
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.step import Work
from hpc_assets.lake.store import read_record
from hpc_assets.pipeline.inputs.slide_files import STILL_CHANGING, lost_reason, read_slide_files
from hpc_assets.pipeline.spreading import map_slides
from hpc_assets.slides.files import stamp
from hpc_assets.slides.header import BadSlideError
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
    kind: FeatureKind | None = None
    """Of imported features."""
    attempt: str | None = None
    """A failure stands until the file is touched or the time limit changes."""


Filler = Callable[[Path, float, Pack], Tiled]
"""From a file and its pixel size. It must be picklable."""


@dataclass(frozen=True)
class Cut:
    """How one slide becomes tiles."""

    recipe: object
    """All that decides the tiles, but for the slide."""
    filler: Callable[[], Filler]
    """Called only if the pack has to be filled."""


@dataclass(frozen=True)
class _Job:
    path: Path
    stamp: list[int]
    mpp: float
    fill: Filler
    pack: Pack


def pack_of(work: Work, sha256: str, mpp: float, cut: Cut) -> Pack:
    return Pack(work.lake.root, digest(VERSION, sha256, mpp, cut.recipe))


def pack_each(work: Work, slides: pl.DataFrame, cuts: Sequence[Cut]) -> pl.DataFrame:
    """Adds each slide's `pack` and the fields of `Tiled` to its `slide_id`, `sha256` and `mpp`."""
    limit = work.study.compute.slide_time_limit_s

    @cache
    def located() -> dict[str | None, tuple[Path, list[int]]]:
        return {file.sha256: (path, file.stamp) for path, file in read_slide_files(work).items()}

    keys, results, jobs = [], {}, []
    for (sha256, mpp), cut in zip(slides.select("sha256", "mpp").rows(), cuts, strict=True):
        pack = pack_of(work, sha256, mpp, cut)
        keys.append(pack.key)
        known = read_record(pack.path("json"), Tiled)
        if known and not known.attempt and pack.exists():
            results[pack.key] = known
        elif sha256 not in located():
            results[pack.key] = Tiled(status="pending", reason=STILL_CHANGING)
        elif known and known.attempt == digest(located()[sha256][1], limit):
            results[pack.key] = known
        else:
            jobs.append(_Job(*located()[sha256], mpp, cut.filler(), pack))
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
        [results[key].model_dump(exclude={"attempt", "kind"}) | {"pack": key} for key in keys],
        schema=dict.fromkeys(("status", "reason", "pack"), pl.String) | counts,
    )
    return slides.select("slide_id", "sha256", "mpp").hstack(outcome)


def _pack(job: _Job) -> Tiled:
    try:
        result = job.fill(job.path, job.mpp, job.pack)
    except BadSlideError as error:
        result = Tiled(status="quarantined", reason=str(error))
    if job.path.exists() and stamp(job.path) == job.stamp:
        return result
    job.pack.discard()
    return Tiled(status="pending", reason=STILL_CHANGING)
