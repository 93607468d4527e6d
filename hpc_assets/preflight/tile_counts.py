"""The tiles of each usable slide: counted where it is tiled, and otherwise estimated."""

import math
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Literal

import polars as pl

from hpc_assets.lake.packs import Pack
from hpc_assets.lake.step import Work
from hpc_assets.lake.store import read_record
from hpc_assets.pipeline.images.packing import Tiled, pack_of
from hpc_assets.pipeline.images.tiles import hpc_cut
from hpc_assets.pipeline.inputs.slide_files import SlideFile, read_slide_files
from hpc_assets.pipeline.spreading import map_slides
from hpc_assets.preflight.overview import plan_glance, tissue_tiles
from hpc_assets.slides.grid import coarsest_level

SAMPLED_SLIDES = 40
# A slide file's bytes for each level-0 pixel of tissue; see docs/preflight.md.
_BYTES_PER_PIXEL = 0.5


@dataclass
class SlideTiles:
    slide_id: str
    path: Path
    file: SlideFile
    mpp: float
    pack: Pack
    tiles: float = 0
    is_packed: bool = False
    basis: Literal["counted", "overview", "file size"] = "file size"

    @property
    def file_bytes(self) -> int:
        return sum(self.file.stamp[::3])

    @property
    def bulk(self) -> float:
        """Glass compresses to almost nothing, so this grows with the area of tissue."""
        return self.file_bytes * self.mpp**2

    def pixels_read(self, area_um2: float, tile_mpp: float) -> float:
        downsamples = (self.file.header and self.file.header.downsamples) or (1,)
        level = coarsest_level(downsamples, tile_mpp / self.mpp)
        return area_um2 / (self.mpp * downsamples[level]) ** 2


def count_tiles(work: Work, usable: pl.DataFrame) -> list[SlideTiles]:
    files = {file.sha256: (path, file) for path, file in read_slide_files(work).items()}
    slides, cut = [], hpc_cut(work)
    for slide_id, sha256, mpp in usable["slide_id", "sha256", "mpp"].rows():
        if sha256 not in files:
            continue  # It has changed within this check.
        pack = pack_of(work, sha256, mpp, cut)
        slides.append(slide := SlideTiles(slide_id, *files[sha256], mpp, pack))
        if (known := read_record(pack.path("json"), Tiled)) and (known.attempt or pack.exists()):
            slide.tiles, slide.is_packed, slide.basis = known.n_tiles or 0, True, "counted"
        elif slide.file.features:
            slide.tiles, slide.basis = slide.file.features.n_tiles, "counted"
    _glance_at_some(work, [slide for slide in slides if slide.basis != "counted"])
    _scale_by_bulk(slides, work.study.tiling.tile_px * work.study.tiling.mpp)
    return slides


def _glance_at_some(work: Work, slides: list[SlideTiles]) -> None:
    """Spread evenly from the smallest to the largest."""
    by_path = {slide.path: slide for slide in sorted(slides, key=attrgetter("bulk"))}
    glances = [
        glance
        for path, slide in by_path.items()
        if (header := slide.file.header)
        and (glance := plan_glance(path, header, slide.mpp, work.study.tiling))
    ]
    count = min(SAMPLED_SLIDES, len(glances))
    sample = [glances[int((place + 0.5) * len(glances) / count)] for place in range(count)]
    for glance, tiles in map_slides(
        work, "Reading overviews", tissue_tiles, sample, attrgetter("path")
    ):
        if isinstance(tiles, int):
            by_path[glance.path].tiles, by_path[glance.path].basis = tiles, "overview"


def _scale_by_bulk(slides: list[SlideTiles], tile_um: float) -> None:
    per_bulk = 1 / (_BYTES_PER_PIXEL * tile_um**2)
    if judged := [slide for slide in slides if slide.tiles]:
        per_bulk = sum(slide.tiles for slide in judged) / sum(slide.bulk for slide in judged)
    for slide in slides:
        if slide.basis == "file size" and (header := slide.file.header):
            sides = header.bounds[2:] if header.bounds else (header.width, header.height)
            most = math.prod(side // round(tile_um / slide.mpp) for side in sides)
            slide.tiles = min(most, per_bulk * slide.bulk)
