"""Faults of preparation and scanning, drawn onto a stained section."""

import cv2
import numpy as np
from numpy.random import Generator

from hpc_assets.slides.stain import Pixels

_SHARE_OF_SLIDES = 0.25
_DEFOCUS_UM = 6
_GREEN_INK = (20, 120, 80)


def spoil(rng: Generator, rgb: Pixels) -> Pixels:
    """Some slides get a patch that is out of focus, and some a stroke of a marker pen."""
    side = len(rgb)
    is_blurred, is_inked = rng.random(2) < _SHARE_OF_SLIDES
    x, y, *ends = map(int, rng.uniform(0.25, 0.75, 6) * side)
    if is_blurred:
        patch = cv2.circle(np.zeros((side, side), np.uint8), (x, y), side // 6, (1,), -1)
        cv2.copyTo(cv2.GaussianBlur(rgb, (0, 0), _DEFOCUS_UM), patch, rgb)
    if is_inked:
        inked = cv2.line(rgb.copy(), ends[:2], ends[2:], _GREEN_INK, side // 12)
        cv2.addWeighted(inked, 0.85, rgb, 0.15, 0, rgb)
    return rgb
