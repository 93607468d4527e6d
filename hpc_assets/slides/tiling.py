"""Cutting a slide into tissue tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from openslide import OpenSlideError

from hpc_assets.slides.grid import Block, Grid, coarsest_level, lay_grid, read_block
from hpc_assets.slides.header import BadSlideError, open_slide
from hpc_assets.slides.quality import tissue_mask
from hpc_assets.slides.regions import Region
from hpc_assets.slides.stain import Pixels
from hpc_assets.study.settings import Tiling

_OVERVIEW_PX_PER_TILE = 12


@dataclass(frozen=True)
class Tile:
    tile_id: int
    row: int
    column: int
    x: int
    y: int
    size: int
    background: float
    pixels: Pixels


class Tiler:
    """Iterates once over a slide's tissue tiles, holding one block of pixels at a time."""

    def __init__(
        self,
        path: Path,
        mpp: float,
        settings: Tiling,
        overlap: float = 0,
        region: Region | None = None,
    ) -> None:
        self._path, self._settings, self._region = path, settings, region
        self._slide = open_slide(path)
        self.grid = lay_grid(self._slide, round(settings.tile_px * settings.mpp / mpp), overlap)
        self.level = coarsest_level(self._slide.level_downsamples, settings.mpp / mpp)
        self.unreadable = 0

    def __iter__(self) -> Iterator[Tile]:
        kept = 0
        try:
            candidates = self._find_candidates()
            for part in self.grid.blocks(self._slide.level_downsamples[self.level]):
                for tile in self._tiles_of(part, candidates):
                    kept += 1
                    yield tile
        finally:
            self._slide.close()
        if self.unreadable > self._settings.max_unreadable * (kept + self.unreadable):
            raise BadSlideError(
                f"{self.unreadable:,} of {kept + self.unreadable:,} tiles cannot be decoded. "
                "Copy or scan the slide again."
            )

    def _find_candidates(self) -> NDArray[np.bool_]:
        """Tiles that may be tissue, by an overview level. It errs towards keeping a tile."""
        grid, settings = self.grid, self._settings
        shape = (len(grid.rows), len(grid.columns))
        candidates = self._region.covers(grid) if self._region else np.ones(shape, bool)
        downsamples = self._slide.level_downsamples
        level = coarsest_level(downsamples, grid.size / _OVERVIEW_PX_PER_TILE)
        if level <= self.level:
            return candidates
        # In the overview, the least tissue that is kept may be averaged evenly with glass.
        least = 1 - settings.max_background
        luma = 255 - int(least * (255 - settings.background_luma))
        chroma = int(least * settings.min_chroma)
        for part in grid.blocks(downsamples[level]):
            if block := self._read(part, level):
                tissue = block.shares(tissue_mask(block.pixels, luma, chroma))
                candidates[np.ix_(part.rows, part.columns)] &= tissue >= least / 4
        return candidates

    def _tiles_of(self, part: Grid, candidates: NDArray[np.bool_]) -> Iterator[Tile]:
        found = np.argwhere(candidates[np.ix_(part.rows, part.columns)])
        if not len(found):
            return
        found += (part.rows.start, part.columns.start)
        first, last = found.min(axis=0), found.max(axis=0) + 1
        part = self.grid.part(range(first[0], last[0]), range(first[1], last[1]))
        if block := self._read(part, self.level):
            tiles = (self._tile(block, row, column) for row, column in found.tolist())
            yield from (tile for tile in tiles if tile.background <= self._settings.max_background)
        elif len(found) == 1:
            self.unreadable += 1
        else:
            for row, column in found.tolist():
                yield from self._tiles_of(part.only(row, column), candidates)

    def _tile(self, block: Block, row: int, column: int) -> Tile:
        grid, settings = self.grid, self._settings
        pixels = block.cut(row, column, settings.tile_px)
        tissue = tissue_mask(pixels, settings.background_luma, settings.min_chroma)
        background = 1 - int(np.count_nonzero(tissue)) / tissue.size
        tile_id = row * len(grid.columns) + column
        return Tile(
            tile_id, row, column, *grid.position(row, column), grid.size, background, pixels
        )

    def _read(self, part: Grid, level: int) -> Block | None:
        try:
            return read_block(self._slide, part, level)
        except OpenSlideError:
            # After one error, an OpenSlide handle fails every call.
            self._slide.close()
            self._slide = open_slide(self._path)
            return None
