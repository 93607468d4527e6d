"""A slide's tissue and its tiles' calls, in one small picture. Memory follows the picture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.slides.stain import Pixels


@dataclass(frozen=True)
class View:
    """The part of a slide that a picture shows. Tiles are rows of `x`, `y` and `size`."""

    left: int
    top: int
    downsample: float
    """Level-0 pixels in one of the picture's."""
    shape: tuple[int, int]

    @classmethod
    def around(cls, tiles: pl.DataFrame, longest_px: int) -> Self:
        edges = _edges(tiles)
        corner = edges[:, :2].min(axis=0)
        extent = edges[:, 2:].max(axis=0) - corner
        downsample = float(extent.max() / longest_px)
        width, height = np.round(extent / downsample).clip(1).astype(int).tolist()
        return cls(int(corner[0]), int(corner[1]), downsample, (height, width))

    def boxes(self, tiles: pl.DataFrame) -> NDArray[np.int64]:
        """Left, top, right and bottom in the picture. The smallest tile still gets a pixel."""
        shifted = _edges(tiles) - (self.left, self.top) * 2
        edges = np.round(shifted / self.downsample).astype(np.int64)
        starts = np.minimum(edges[:, :2], np.array(self.shape[::-1]) - 1)
        return np.hstack([starts, np.maximum(edges[:, 2:], starts + 1)])


class CallMap(NamedTuple):
    positions: NDArray[np.uint8]
    """The most probable class of each pixel, from 1. It is 0 where no tile lies."""
    confidence: NDArray[np.float64]


def call_map(view: View, tiles: pl.DataFrame) -> CallMap:
    """Each pixel has the mean `probabilities` of the tiles that cover it."""
    boxes = view.boxes(tiles)
    probabilities = tiles["probabilities"].explode().to_numpy().reshape(tiles.height, -1)
    cover = _sum_boxes(view, boxes, np.ones(tiles.height))
    positions, best = np.zeros(view.shape, np.uint8), np.zeros(view.shape)
    for position, values in enumerate(probabilities.T, 1):
        total = _sum_boxes(view, boxes, values)
        is_ahead = (cover > 0) & (total > best)
        positions[is_ahead], best[is_ahead] = position, total[is_ahead]
    return CallMap(positions, best / cover.clip(1))


class Mosaic:
    """Tiles shrunk into their places, on white."""

    def __init__(self, view: View) -> None:
        self.pixels: Pixels = np.full((*view.shape, 3), 255, np.uint8)
        self._is_laid = np.zeros(view.shape, bool)

    def lay(self, box: NDArray[np.int64], read: Callable[[], Pixels]) -> None:
        """A tile whose place is already filled is not read."""
        left, top, right, bottom = box.tolist()
        place = np.s_[top:bottom, left:right]
        if not self._is_laid[place].all():
            tile = read()
            filter_ = cv2.INTER_AREA if len(tile) > bottom - top else cv2.INTER_CUBIC
            size = (right - left, bottom - top)
            self.pixels[place] = cv2.resize(tile, size, interpolation=filter_)
            self._is_laid[place] = True


def uniform_to_mixed(slides: pl.DataFrame, count: int) -> pl.DataFrame:
    """Slides at even ranks of `entropy`, both ends included, with their `position`."""
    ranks = np.linspace(0, slides.height - 1, min(count, slides.height)).round().astype(int)
    return (
        slides.sort("entropy", "slide_id").select(pl.all().gather(ranks)).with_row_index("position")
    )


def _edges(tiles: pl.DataFrame) -> NDArray[np.int64]:
    x, y, size = tiles.select("x", "y", "size").to_numpy().astype(np.int64).T
    return np.column_stack([x, y, x + size, y + size])


def _sum_boxes(
    view: View, boxes: NDArray[np.int64], values: NDArray[np.floating]
) -> NDArray[np.float64]:
    """Each value is put at its box's corners, from where running sums spread it over the box."""
    left, top, right, bottom = boxes.T
    corners = np.zeros((view.shape[0] + 1, view.shape[1] + 1))
    for rows, columns, sign in (
        (top, left, 1),
        (top, right, -1),
        (bottom, left, -1),
        (bottom, right, 1),
    ):
        np.add.at(corners, (rows, columns), sign * values)
    return corners.cumsum(axis=0).cumsum(axis=1)[:-1, :-1]
