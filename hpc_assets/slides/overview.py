"""A small picture of the scanned area, with what became of each tile."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from io import BytesIO
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from hpc_assets.slides.grid import BLOCK_PX, Box, Grid
from hpc_assets.slides.stain import Pixels

LONGEST_PX = 1024


class Fate(IntEnum):
    background = 0
    kept = 1
    unreadable = 2
    artefact = 3


@dataclass(frozen=True)
class Overview:
    pixels: Pixels
    downsample: float
    tile_size: int
    """In level-0 pixels. The grid starts at the picture's corner."""
    fates: NDArray[np.uint8]
    """By row and column."""

    def to_bytes(self) -> bytes:
        jpeg = np.frombuffer(as_jpeg(self.pixels), np.uint8)
        scale = (self.downsample, self.tile_size)
        np.savez(file := BytesIO(), jpeg=jpeg, scale=scale, fates=self.fates)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Overview":
        with np.load(BytesIO(content)) as arrays:
            pixels = np.asarray(cv2.imdecode(arrays["jpeg"], cv2.IMREAD_COLOR_RGB), np.uint8)
            downsample, tile_size = arrays["scale"].tolist()
            return cls(pixels, downsample, int(tile_size), arrays["fates"])


def as_jpeg(rgb: Pixels) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, 85]
    return cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), options)[1].tobytes()


class Painter:
    """Builds an overview from blocks of any level, as they are read for tiling."""

    def __init__(self, grid: Grid, width: int, height: int, finest: float) -> None:
        self._grid, self._right, self._bottom = grid, grid.left + width, grid.top + height
        self.downsample = max(finest, max(width, height) / LONGEST_PX)
        shape = [max(1, round(side / self.downsample)) for side in (height, width)]
        pixels = np.full((*shape, 3), 255, np.uint8)
        fates = np.zeros((len(grid.rows), len(grid.columns)), np.uint8)
        self._slack = 0
        self.overview = Overview(pixels, self.downsample, grid.size, fates)

    def paint(self, box: Box, downsample: float, pixels: Pixels) -> None:
        self._slack = max(self._slack, int(downsample) - 1)
        origin = (self._grid.left, self._grid.top) * 2
        left, top, right, bottom = (
            max(0, round((edge * downsample - start) / self.downsample))
            for edge, start in zip(box, origin, strict=True)
        )
        place = self.overview.pixels[top:bottom, left:right]
        if place.size:
            shrinks = downsample < self.downsample
            filter_ = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
            place[:] = cv2.resize(pixels, place.shape[1::-1], interpolation=filter_)

    def whole(self, downsample: float) -> Iterator[Box]:
        return _blocks((self._grid.left, self._grid.top, self._right, self._bottom), downsample)

    def margins(self, downsample: float) -> Iterator[Box]:
        """What lies to the right of the last whole tile, and below it."""
        grid = self._grid
        right, bottom = grid.position(len(grid.rows), len(grid.columns))
        # Levels round the grid's edge apart, which would leave a seam.
        right, bottom = max(grid.left, right - self._slack), max(grid.top, bottom - self._slack)
        yield from _blocks((right, grid.top, self._right, bottom), downsample)
        yield from _blocks((grid.left, bottom, self._right, self._bottom), downsample)


def _blocks(area: Box, downsample: float) -> Iterator[Box]:
    left, top, right, bottom = (round(edge / downsample) for edge in area)
    for y, x in product(range(top, bottom, BLOCK_PX), range(left, right, BLOCK_PX)):
        yield x, y, min(x + BLOCK_PX, right), min(y + BLOCK_PX, bottom)
