"""Drawn sheets of tissue at 1 um/px, so every length here is in micrometres.

A sheet's three planes are its amounts of haematoxylin, eosin and blood. The tissues differ in
texture, since stain normalisation removes a tile's mean colour.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Dyes = NDArray[np.uint8]
Field = NDArray[np.float32]
Points = NDArray[np.float64]

SHEET_PX = 1536
# OpenCV draws between pixels when coordinates carry this many fractional bits.
_BITS = 3


def smooth_noise(rng: Generator, side: int, grain: float, stretch: float = 1) -> Field:
    """About standard normal, with features `grain` high and `stretch` times as wide."""
    shape = (int(side / grain) + 2, int(side / grain / stretch) + 2)
    coarse = rng.standard_normal(shape, np.float32)
    return np.asarray(cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC), np.float32)


def draw_sheets(rng: Generator) -> list[Dyes]:
    """One sheet for each of `TISSUES`."""
    return [np.asarray(cv2.GaussianBlur(draw(rng), (3, 3), 0.5), np.uint8) for draw in _DRAW]


def _tumour(rng: Generator) -> Dyes:
    """Crowded, irregular glands: tall dark cells around an empty lumen."""
    sheet = _dyes(22 + 6 * _noise(rng, 4), 85 + 20 * _noise(rng, 3, 3))
    _nuclei(sheet, rng, _scatter(rng, 900), (4, 1.6))
    for centre in _lattice(rng, spacing=78):
        _gland(sheet, rng, centre)
    return sheet


def _gland(sheet: Dyes, rng: Generator, centre: Points) -> None:
    angles = np.linspace(0, 2 * np.pi, 30, endpoint=False)
    lobes = sum(rng.uniform(0, 0.4 / n) * np.cos(n * angles + rng.uniform(0, 7)) for n in (2, 3, 4))
    outwards = np.column_stack([np.cos(angles), np.sin(angles)])
    wall = rng.uniform(31, 42) * (1 + lobes + np.zeros_like(angles))
    for radii, dyes in ((wall, (72, 88)), (np.maximum(wall - 25, 2), (3, 6))):
        outline = (centre + outwards * radii[:, None]) * 2**_BITS
        cv2.fillPoly(sheet, [outline.astype(np.int32)], dyes, cv2.LINE_AA, _BITS)
    basal = wall - rng.uniform(6, 12, len(wall))
    _nuclei(sheet, rng, centre + outwards * basal[:, None], (5.2, 2.1), np.degrees(angles))


def _stroma(rng: Generator) -> Dyes:
    """Wavy collagen, with spindle cells along the fibres."""
    fibres = 0.8 * _noise(rng, 3, 16) + 0.5 * _noise(rng, 9, 10)
    sheet = _dyes(17 + 6 * fibres, 100 + 40 * fibres)
    cells = _scatter(rng, 900)
    _nuclei(sheet, rng, cells, (7, 1.3), rng.normal(0, 7, len(cells)))
    across, down = np.meshgrid(*[np.arange(SHEET_PX, dtype=np.float32)] * 2)
    down = down + 22 * _noise(rng, 170) + 2.5 * _noise(rng, 22)
    waved = cv2.remap(sheet, across, down, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    return np.asarray(waved, np.uint8)


def _lymphocytes(rng: Generator) -> Dyes:
    """Small, round, dark nuclei with hardly any cytoplasm."""
    sheet = _dyes(38 + 10 * _noise(rng, 4), 58 + 16 * _noise(rng, 5))
    cells = _lattice(rng, spacing=8.5)
    cells = cells[rng.random(len(cells)) < 0.88]
    _nuclei(sheet, rng, cells, (2.6, 2.4), haematoxylin=205)
    return sheet


def _mucin(rng: Generator) -> Dyes:
    """Pale blue-grey pools with wisps, between thin fibrous septa."""
    wisps = _noise(rng, 16, 2) + 0.3 * _noise(rng, 5, 3)
    septa = np.exp(-((_noise(rng, 55) / 0.09) ** 2))
    sheet = _dyes(33 + 6 * wisps, 17 + 3 * wisps + 70 * septa)
    _nuclei(sheet, rng, _scatter(rng, 9000), (3, 2.2), haematoxylin=130)
    return sheet


def _necrosis(rng: Generator) -> Dyes:
    """Granular, cracked pink debris, dusted with fragments of nuclei."""
    grains = 0.8 * _noise(rng, 3) + 0.6 * _noise(rng, 8)
    solid = np.clip(2.5 * (_noise(rng, 11) + 1.3), 0.15, 1)
    sheet = _dyes((24 + 7 * grains) * solid, (122 + 26 * grains) * solid)
    _nuclei(sheet, rng, _scatter(rng, 200), (1.4, 1.1))
    _red_cells(sheet, _scatter(rng, 2500))
    return sheet


_DRAW: tuple[Callable[[Generator], Dyes], ...] = (_tumour, _stroma, _lymphocytes, _mucin, _necrosis)
TISSUES = ("tumour", "stroma", "lymphocytes", "mucin", "necrosis")


def _noise(rng: Generator, grain: float, stretch: float = 1) -> Field:
    return smooth_noise(rng, SHEET_PX, grain, stretch)


def _dyes(haematoxylin: NDArray[np.floating], eosin: NDArray[np.floating]) -> Dyes:
    planes = [plane.clip(0, 255).astype(np.uint8) for plane in (haematoxylin, eosin)]
    return np.dstack([*planes, np.zeros_like(planes[0])])


def _red_cells(sheet: Dyes, centres: Points) -> None:
    for x, y in centres.astype(int).tolist():
        cv2.circle(sheet, (x, y), 3, (10, 110, 130), -1)


def _scatter(rng: Generator, area_each: float) -> Points:
    return rng.uniform(0, SHEET_PX, (round(SHEET_PX**2 / area_each), 2))


def _lattice(rng: Generator, spacing: float) -> Points:
    """A shaken honeycomb, in random order: packed, yet seldom overlapping."""
    across, down = np.meshgrid(*(np.arange(0, SHEET_PX, spacing * step) for step in (1.0, 0.87)))
    across[::2] += spacing / 2
    points = np.column_stack([across.ravel(), down.ravel()])
    return rng.permutation(points + rng.normal(0, 0.15 * spacing, points.shape))


def _nuclei(
    sheet: Dyes,
    rng: Generator,
    centres: Points,
    radii: tuple[float, float],
    degrees: Points | None = None,
    haematoxylin: float = 180,
) -> None:
    count = len(centres)
    degrees = rng.uniform(0, 180, count) if degrees is None else degrees
    axes = np.multiply(radii, rng.uniform(0.75, 1.2, (count, 2)))
    shades = haematoxylin * rng.uniform(0.75, 1.2, count)
    rows = np.column_stack([centres * 2**_BITS, axes * 2**_BITS, degrees, shades]).astype(int)
    for x, y, long, short, angle, shade in rows.tolist():
        cv2.ellipse(sheet, (x, y), (long, short), angle, 0, 360, (shade, 70), -1, cv2.LINE_8, _BITS)
