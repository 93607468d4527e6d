"""Images as base64 text, so that a table can hold them."""

from base64 import b64decode, b64encode
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray

ZERO_LEVEL = 128
"""The grey level of a signed map's 0."""


def as_text(image: NDArray[np.uint8], kind: Literal[".png", ".jpg"]) -> str:
    """A grey or RGB image."""
    ordered = image[..., ::-1] if image.ndim == 3 else image
    return b64encode(cv2.imencode(kind, ordered)[1].tobytes()).decode()


def from_text(text: str) -> NDArray[np.uint8]:
    image = np.asarray(cv2.imdecode(np.frombuffer(b64decode(text), np.uint8), cv2.IMREAD_UNCHANGED))
    return np.asarray(image[..., ::-1] if image.ndim == 3 else image, np.uint8)


def as_levels(signed: NDArray[np.float32]) -> tuple[NDArray[np.uint8], float]:
    """Grey levels around `ZERO_LEVEL`, and the value of one level."""
    step = float(np.abs(signed).max()) / (ZERO_LEVEL - 1)
    return (np.round(signed / (step or 1)) + ZERO_LEVEL).astype(np.uint8), step
