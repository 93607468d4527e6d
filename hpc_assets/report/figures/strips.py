"""Labelled strips of tiles, in columns across the sheet."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from hpc_assets.report.figures.colours import ink_on
from hpc_assets.report.figures.fonts import SMALL
from hpc_assets.report.figures.sheet import LEFT, RIGHT, Sheet
from hpc_assets.report.results import TileSource

TILES_PER_STRIP = 4
TAB_ROOM, TAB_SIZE = 2.45, SMALL + 0.5
_COLUMNS = 4
# In the pixels of one mosaic, which draws far faster than an image for each tile.
_SIDE, _SEAM, _TAB, _GUTTER, _ABOVE = 92, 2, 26, 22, 8
_ACROSS = TILES_PER_STRIP * (_SIDE + _SEAM) - _SEAM + _GUTTER
_DOWN = _TAB + _SIDE + _ABOVE


def first_tiles(gallery: pl.DataFrame, group: str) -> pl.DataFrame:
    shown = gallery.filter(pl.col("position") < TILES_PER_STRIP).sort(group, "position")
    return shown.select(pl.col(group).alias("strip"), "position", "pack", "tile_id")


def draw_strips(
    sheet: Sheet, rows: pl.DataFrame, tiles: TileSource, tabs: Mapping[int, tuple[str, str]]
) -> None:
    """`rows` are from `first_tiles`, and `tabs` has the label and colour above each strip."""
    import cv2

    corners = {
        strip: (at % _COLUMNS * _ACROSS, at // _COLUMNS * _DOWN) for at, strip in enumerate(tabs)
    }
    shape = (-(-len(tabs) // _COLUMNS) * _DOWN, _COLUMNS * _ACROSS - _GUTTER, 3)
    mosaic = np.full(shape, 255, np.uint8)
    for (strip, position), pixels in zip(
        rows["strip", "position"].rows(), tiles(rows), strict=True
    ):
        x, y = corners[strip][0] + position * (_SIDE + _SEAM), corners[strip][1] + _TAB
        small = cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
        mosaic[y : y + _SIDE, x : x + _SIDE] = small
    scale = (RIGHT - LEFT) / shape[1]
    for strip, (label, colour) in tabs.items():
        x, y = corners[strip]
        mosaic[y : y + _TAB - _SEAM, x : x + _ACROSS - _GUTTER] = list(bytes.fromhex(colour[1:]))
        place = (LEFT + x * scale + 0.05, sheet.y + (y + _TAB / 2) * scale)
        sheet.text(*place, label, size=TAB_SIZE, colour=ink_on(colour), bold=True, room=TAB_ROOM)
    axes = sheet.axes(LEFT, RIGHT - LEFT, shape[0] * scale, bare=True)
    axes.imshow(mosaic, aspect="auto", interpolation="none")
    sheet.y += shape[0] * scale
