"""An overview with its tiles marked, a legend and a scale bar."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from hpc_assets.slides.overview import Fate, Overview, as_jpeg
from hpc_assets.slides.stain import Pixels

_LEAST_WIDTH_PX = 400
_LINE_PX = 20
_FONT, _FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.42
_BLACK = (0, 0, 0)
_OUTLINE = (0, 110, 60)
# Each is a colour and its opacity. Kept tissue keeps its own colours.
_WASHES = {
    Fate.kept: ((255, 255, 255), 0.0),
    Fate.background: ((150, 160, 170), 0.35),
    Fate.unreadable: ((0, 70, 220), 0.85),
    Fate.artefact: ((255, 190, 0), 0.55),
}


def draw_thumbnail(overview: Overview, mpp: float) -> bytes:
    """As a JPEG, with no text but counts and the scale."""
    height, width = overview.pixels.shape[:2]
    picture = np.full((height + 3 * _LINE_PX, max(width, _LEAST_WIDTH_PX), 3), 255, np.uint8)
    picture[:height, :width] = _marked(overview)
    _draw_legend(picture[height:], overview.fates)
    _draw_scale_bar(picture[height:], overview.downsample * mpp)
    return as_jpeg(picture)


def _marked(overview: Overview) -> Pixels:
    tile_px = overview.tile_size / overview.downsample
    rows, columns = (
        np.minimum(((np.arange(side) + 0.5) / tile_px).astype(int), tiles)
        for side, tiles in zip(overview.pixels.shape[:2], overview.fates.shape, strict=True)
    )
    # The margin that holds no whole tile is left out as background is.
    fates = np.pad(overview.fates, (0, 1)).take(rows, axis=0).take(columns, axis=1)
    marked = overview.pixels.copy()
    for fate, (_, opacity) in _WASHES.items():
        if opacity and (mask := fates == fate).any():
            cv2.copyTo(_washed(overview.pixels, fate), mask.view(np.uint8), marked)
    is_kept = fates == Fate.kept
    is_inside = np.asarray(cv2.erode(is_kept.view(np.uint8), np.ones((3, 3), np.uint8)), bool)
    # Lines between smaller tiles would hide the tissue.
    if tile_px >= 16:
        is_inside[np.diff(rows, prepend=-1) > 0] = False
        is_inside[:, np.diff(columns, prepend=-1) > 0] = False
    marked[is_kept & ~is_inside] = _OUTLINE
    return marked


def _washed(pixels: Pixels, fate: Fate) -> Pixels:
    colour, opacity = _WASHES[fate]
    table = np.arange(256)[None, :, None] * (1 - opacity) + np.array(colour) * opacity
    return np.asarray(cv2.LUT(pixels, table.round().astype(np.uint8)), np.uint8)


def _draw_legend(strip: Pixels, fates: NDArray[np.uint8]) -> None:
    counts = np.bincount(fates.ravel(), minlength=len(Fate))
    shown = [fate for fate in _WASHES if counts[fate] or fate in (Fate.kept, Fate.background)]
    for place, fate in enumerate(shown):
        x, y = 6 + 190 * (place % 2), 6 + _LINE_PX * (place // 2)
        swatch = strip[y : y + 12, x : x + 12]
        swatch[:] = _washed(swatch.copy(), fate)
        if fate == Fate.kept:
            cv2.rectangle(strip, (x, y), (x + 11, y + 11), _OUTLINE)
        _write(strip, f"{fate.name}: {counts[fate]:,}", x + 18, y + 11)


def _draw_scale_bar(strip: Pixels, mpp: float) -> None:
    most_um = strip.shape[1] / 4 * mpp
    decade = 10 ** math.floor(math.log10(most_um))
    length_um = max((step for step in (2, 5) if step * decade <= most_um), default=1) * decade
    length_px, y = round(length_um / mpp), 2 * _LINE_PX + 9
    strip[y : y + 4, 6 : 6 + length_px] = _BLACK
    _write(strip, f"{length_um / 1000:g} mm", length_px + 12, y + 6)


def _write(strip: Pixels, text: str, x: int, y: int) -> None:
    cv2.putText(strip, text, (x, y), _FONT, _FONT_SCALE, _BLACK, 1, cv2.LINE_AA)
