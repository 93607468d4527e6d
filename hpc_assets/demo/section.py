"""A stained section on glass, pieced together from sheets of tissue."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from hpc_assets.demo.textures import SHEET_PX, Dyes, smooth_noise
from hpc_assets.slides.stain import Pixels

_PLAN_PX = 192
_TISSUE_SHARE_OF_SLIDE = 0.66
_GLASS = np.array([245, 244, 246])
# Optical density in red, green and blue of a full dose of haematoxylin, eosin and blood.
_ABSORBANCE = np.array([[1.45, 0.10, 0.0], [1.85, 1.20, 0.7], [0.72, 0.52, 0.9]])
_MAX_DENSITY = 3


def draw_section(
    rng: Generator, sheets: Sequence[Dyes], shares: Sequence[float], side: int
) -> Dyes:
    """An irregular piece of tissue, in which each sheet covers its share."""
    section = np.zeros((side, side, 3), np.uint8)
    for sheet, region in zip(sheets, _plan_regions(rng, shares), strict=True):
        # The plan is coarse. Blurring before enlarging rounds off its steps.
        mask = cv2.resize(cv2.blur(region * np.uint8(255), (3, 3)), (side, side))
        # Below a third, so that no glass shows where three regions meet.
        mask = cv2.threshold(mask, 80, 255, cv2.THRESH_BINARY)[1]
        left, top, width, height = cv2.boundingRect(mask)
        if width:
            box = np.s_[top : top + height, left : left + width]
            cv2.copyTo(_turned_crop(rng, sheet, width, height), mask[box], section[box])
    return section


def stain(section: Dyes, strengths: tuple[float, float]) -> Pixels:
    """Beer-Lambert colours, with a laboratory's strengths of haematoxylin and eosin."""
    density = cv2.transform(section, _ABSORBANCE * (*strengths, 1) / _MAX_DENSITY)
    light = _GLASS * np.exp(-np.linspace(0, _MAX_DENSITY, 256))[:, None]
    return np.asarray(cv2.LUT(density, light.round().astype(np.uint8)[None]), np.uint8)


def _plan_regions(rng: Generator, shares: Sequence[float]) -> list[NDArray[np.bool_]]:
    """Each tissue takes the highest ground that is still free on a random landscape."""
    free = _outline(rng)
    area = np.count_nonzero(free)
    regions = [free] * len(shares)
    # The largest goes last and keeps what is left, which would cut a small one into slivers.
    for tissue in np.argsort(shares)[:-1]:
        hill = rng.choice(np.argwhere(free))
        height = _roughness(rng) - _distance_from(*hill)
        taken = min(1, shares[tissue] * area / np.count_nonzero(free))
        regions[tissue] = free & (height > np.quantile(height[free], 1 - taken))
        free &= ~regions[tissue]
    return regions


def _outline(rng: Generator) -> NDArray[np.bool_]:
    height = 0.6 * _roughness(rng) - _distance_from(_PLAN_PX / 2, _PLAN_PX / 2)
    return np.asarray(height > np.quantile(height, 1 - _TISSUE_SHARE_OF_SLIDE))


def _roughness(rng: Generator) -> NDArray[np.floating]:
    return 0.05 * smooth_noise(rng, _PLAN_PX, 48) + 0.01 * smooth_noise(rng, _PLAN_PX, 10)


def _distance_from(row: float, column: float) -> NDArray[np.float64]:
    steps = np.arange(_PLAN_PX)
    return np.asarray(np.sqrt((steps[:, None] - row) ** 2 + (steps - column) ** 2) / _PLAN_PX)


def _turned_crop(rng: Generator, sheet: Dyes, width: int, height: int) -> cv2.typing.MatLike:
    centre = (width / 2, height / 2)
    turn = np.asarray(cv2.getRotationMatrix2D(centre, rng.uniform(0, 360), 1), np.float64)
    turn[:, 2] += rng.uniform(0.25, 0.75, 2) * SHEET_PX - centre
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(sheet, turn, (width, height), flags=flags, borderMode=cv2.BORDER_REFLECT)
