"""The most confident tiles of each class, each above the pixels that made it so."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import cv2
import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.report.figures.colours import BLUE, MUTED, RED, ink_on, subtype_colours
from hpc_assets.report.figures.fonts import SMALL
from hpc_assets.report.figures.listing import by_cohort, drawing
from hpc_assets.report.figures.sheet import LEFT, RIGHT, Heading, Sheet, dot
from hpc_assets.report.results import Drawing, Results, TileSource
from hpc_assets.slides.stain import Pixels
from hpc_assets.subtypes.pictures import ZERO_LEVEL, from_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ACROSS, _ROWS_PER_FIGURE = 8, 4
# In the pixels of one mosaic, which draws far faster than an image for each tile.
_SIDE, _SEAM = 194, 5
_INCHES_PER_PX = (RIGHT - LEFT) / (_ACROSS * (_SIDE + _SEAM) - _SEAM)


def top_tile_drawings(results: Results) -> Iterator[Drawing]:
    classes = results.read("subtype_classes").sort("position")["subtype"].to_list()
    maps = results.read("subtype_attributions")["cohort", "slide_id", "tile_id", "attribution_png"]
    gallery = (
        results.read("subtype_gallery")
        .join(maps, ["cohort", "slide_id", "tile_id"])
        .join(results.read("subtype_calls")["cohort", "slide_id", "label"], ["cohort", "slide_id"])
    )
    for cohort, rows in by_cohort(results, gallery):
        rows_per_class = rows["position"].to_numpy().max() // _ACROSS + 1
        step = max(1, _ROWS_PER_FIGURE // rows_per_class)
        for number, first in enumerate(range(0, len(classes), step), 1):
            shown = classes[first : first + step]
            page = rows.filter(pl.col("subtype").is_in(shown)).sort("subtype", "position")
            part = f", part {number}" if len(classes) > step else ""
            yield drawing(
                results,
                partial(draw_top_tiles, page, shown, classes, results.tiles),
                name=f"subtype_gallery_{cohort}{part}",
                title=f"The most confident tiles of each subtype in {cohort}{part}",
                subtitle=f"Each tile is {rows['side_um'][0]:,.0f} µm wide. Below it are its slide, "
                "its probability and the patient's label.",
                caption="Tiles from different patients as far as possible. Under each are its "
                "integrated gradients from a grey field, lightly smoothed and on a scale of their "
                "own. They show what the network responds to, which need not be what causes the "
                "subtype. A fine grid in them comes from the network's strides.",
            )


def draw_top_tiles(
    rows: pl.DataFrame,
    shown: Sequence[str],
    classes: Sequence[str],
    tiles: TileSource,
    *,
    heading: Heading,
) -> Figure:
    sheet, colours = Sheet(heading), subtype_colours(classes)
    sheet.y -= 0.1
    sheet.key([("Pixels that speak for the class", dot(RED, "s")), ("Against it", dot(BLUE, "s"))])
    for name in shown:
        sheet.box(LEFT, sheet.y, RIGHT - LEFT, 0.22, colours[name])
        ink, own = ink_on(colours[name]), rows.filter(pl.col("subtype") == name)
        sheet.text(LEFT + 0.06, sheet.y + 0.11, name, colour=ink, bold=True, room=10)
        sheet.y += 0.25
        if own.is_empty():
            sheet.text(LEFT, sheet.y + 0.1, "No tile is of this class.", colour=MUTED)
            sheet.y += 0.3
        for strip in own.iter_slices(_ACROSS):
            _strip(sheet, strip, tiles(strip))
    return sheet.finish()


def highlighted(tile: Pixels, levels: NDArray[np.uint8]) -> Pixels:
    """A pale tile under its attribution. The strongest hundredth of the pixels are opaque."""
    # Neighbouring pixels take large values of opposite signs, which the eye cannot add up.
    sigma = max(1, len(levels) / 100)
    signed = cv2.GaussianBlur(levels.astype(np.float32) - ZERO_LEVEL, (0, 0), sigma)[..., None]
    opacity = (np.abs(signed) / (np.quantile(np.abs(signed), 0.99) or 1)).clip(0, 1)
    colour = np.where(signed > 0, *(list(bytes.fromhex(each[1:])) for each in (RED, BLUE)))
    grey = 255 - 0.45 * (255 - tile.mean(axis=2, keepdims=True))
    return np.asarray((grey + opacity * (colour - grey)).round(), np.uint8)


def _strip(sheet: Sheet, rows: pl.DataFrame, tiles: Sequence[Pixels]) -> None:
    pitch = _SIDE + _SEAM
    mosaic = np.full((2 * pitch - _SEAM, len(tiles) * pitch - _SEAM, 3), 255, np.uint8)
    high, wide = (px * _INCHES_PER_PX for px in mosaic.shape[:2])
    for at, (row, tile) in enumerate(zip(rows.to_dicts(), tiles, strict=True)):
        filter_ = cv2.INTER_AREA if len(tile) > _SIDE else cv2.INTER_CUBIC
        for y, picture in enumerate((tile, highlighted(tile, from_text(row["attribution_png"])))):
            sized = cv2.resize(picture, (_SIDE, _SIDE), interpolation=filter_)
            mosaic[y * pitch :, at * pitch :][:_SIDE, :_SIDE] = sized
        facts = f"{row['confidence']:.3f}" + (f", {row['label']}" if row["label"] else "")
        x, room = LEFT + at * pitch * _INCHES_PER_PX, _SIDE * _INCHES_PER_PX - 0.05
        sheet.text(x, sheet.y + high + 0.09, row["slide_id"], size=SMALL, room=room)
        sheet.text(x, sheet.y + high + 0.23, facts, size=SMALL, colour=MUTED, room=room)
    sheet.axes(LEFT, wide, high, bare=True).imshow(mosaic, aspect="auto", interpolation="none")
    sheet.y += high + 0.4
