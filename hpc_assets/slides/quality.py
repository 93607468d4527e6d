"""Background, blur and pen scores of a tile, each from 0 (clean) to 1.

They are measured before stain normalisation, which would hide both blur and ink.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from hpc_assets.slides.stain import Pixels

# Light through stained tissue reaches two channels at least, even in a nucleus. One fluorescent
# dye on a black ground lights one.
_UNLIT = 8
_PALE = 180


def tissue_mask(rgb: Pixels, background_luma: int, min_chroma: int) -> NDArray[np.bool_]:
    red, green, blue = cv2.split(rgb)
    low, high = np.minimum(red, green), np.maximum(red, green)
    chroma = np.maximum(high, blue) - np.minimum(low, blue)
    middle = np.maximum(low, np.minimum(high, blue))
    is_dark = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) < background_luma
    return np.asarray(is_dark & (chroma >= min_chroma) & (middle >= _UNLIT))


def with_gaps_filled(tissue: NDArray[np.bool_], width_px: float) -> NDArray[np.bool_]:
    """A closing by a disc, with glass all round, so that a section's edge does not grow."""
    radius, margin = width_px / 2, int(width_px / 2) + 1
    is_far = _depth(np.pad(~tissue, margin, constant_values=True)) > radius
    return tissue | (_depth(~is_far) > radius)[margin:-margin, margin:-margin]


def _depth(mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Each pixel's distance from the nearest one outside the mask."""
    return np.asarray(cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5), np.float32)


def blur_score(rgb: Pixels) -> float:
    """The share of the tile's gradient that survives smoothing, whatever its contrast."""
    luma = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32)
    before, after = _gradient(luma), _gradient(cv2.blur(luma, (5, 5)))
    return min(after / before, 1.0) if before else 1.0


def pen_score(rgb: Pixels) -> float:
    """The share of pixels in colours that haematoxylin and eosin cannot mix."""
    is_ink = _has_ink_colour(rgb)
    return int(np.count_nonzero(is_ink)) / is_ink.size


def ink_score(rgb: Pixels) -> float:
    """The same without pale pixels, since some scanners show bare glass as blue or green."""
    return float((_has_ink_colour(rgb) & (rgb.min(axis=2) < _PALE)).mean())


def _has_ink_colour(rgb: Pixels) -> NDArray[np.bool_]:
    red, green, blue = cv2.split(rgb)
    # These differences stop at 0, so that they fit in a byte.
    greener, redder = cv2.subtract(green, red), cv2.subtract(red, green)
    # Both dyes absorb green most, so in stained tissue green is the weakest channel.
    is_green_or_blue = greener > 12
    # Strong eosin lets more blue through than red ink does, and blood is duller.
    is_red = (redder > 150) & (cv2.subtract(blue, green) < 12)
    is_black = (red < 60) & (cv2.absdiff(red, green) < 12) & (cv2.absdiff(blue, green) < 16)
    return np.asarray(is_green_or_blue | is_red | is_black)


def _gradient(luma: cv2.typing.MatLike) -> float:
    down = cv2.norm(luma[1:], luma[:-1], cv2.NORM_L1)
    return down + cv2.norm(luma[:, 1:], luma[:, :-1], cv2.NORM_L1)
