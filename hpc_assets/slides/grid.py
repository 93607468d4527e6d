"""Where a slide's tiles lie, and reading them from a pyramid level."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import openslide

from hpc_assets.slides.header import LEVEL_TOLERANCE
from hpc_assets.slides.stain import Pixels

_BLOCK_PX = 2048


@dataclass(frozen=True)
class Grid:
    """Whole tiles that do not overlap. Positions and `size` are level-0 pixels."""

    left: int
    top: int
    size: int
    rows: range
    columns: range

    def position(self, row: int, column: int) -> tuple[int, int]:
        return self.left + column * self.size, self.top + row * self.size

    def part(self, rows: range, columns: range) -> "Grid":
        return Grid(self.left, self.top, self.size, rows, columns)

    def blocks(self, downsample: float) -> Iterator["Grid"]:
        """Parts that are small enough to read at once from a level with this downsample."""
        step = max(1, int(_BLOCK_PX * downsample / self.size))
        for row in range(0, len(self.rows), step):
            for column in range(0, len(self.columns), step):
                yield self.part(self.rows[row : row + step], self.columns[column : column + step])


def lay_grid(slide: openslide.OpenSlide, size: int) -> Grid:
    """A grid over the scanned area, in OpenSlide's level-0 frame."""
    left, top, width, height = (
        int(slide.properties.get(f"openslide.bounds-{name}", whole))
        for name, whole in zip(("x", "y", "width", "height"), (0, 0, *slide.dimensions), strict=True)
    )
    return Grid(left, top, size, range(height // size), range(width // size))


def coarsest_level(downsamples: Sequence[float], wanted: float) -> int:
    fine_enough = (i for i, value in enumerate(downsamples) if value <= wanted * LEVEL_TOLERANCE)
    return max(fine_enough, default=0)


def read_block(slide: openslide.OpenSlide, block: Grid, level: int) -> Pixels:
    """The block's pixels at the level's own scale. Unscanned areas come out white."""
    side = block.size / slide.level_downsamples[level]
    extent = (round(len(block.columns) * side), round(len(block.rows) * side))
    corner = block.position(block.rows.start, block.columns.start)
    rgba = np.asarray(slide.read_region(corner, level, extent))
    rgb = np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), np.uint8)
    # A pixel on the edge of a scanned area keeps its own colour: OpenSlide's RGBA is straight.
    rgb[rgba[..., 3] < 128] = 255
    return rgb


def cut(pixels: Pixels, block: Grid, row: int, column: int, tile_px: int) -> Pixels:
    """One tile of a block that `read_block` returned, resampled to `tile_px`."""
    height, width = pixels.shape[0] / len(block.rows), pixels.shape[1] / len(block.columns)
    down, across = row - block.rows.start, column - block.columns.start
    tile = pixels[
        round(down * height) : round((down + 1) * height),
        round(across * width) : round((across + 1) * width),
    ]
    filter_ = cv2.INTER_AREA if min(tile.shape[:2]) >= tile_px else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(tile, (tile_px, tile_px), interpolation=filter_), np.uint8)
