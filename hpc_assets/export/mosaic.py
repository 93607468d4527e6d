"""A gallery's tiles as one picture of a limited size."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

COLUMNS, ROWS = 8, 4

_LARGEST_TILE_PX, _SMALLEST_TILE_PX = 224, 8
_QUALITY = 75


def mosaic(jpegs: Sequence[bytes], most_bytes: int) -> tuple[bytes, int]:
    """The first 32 as a JPEG, and its width. It shrinks until it fits."""
    decoded = (cv2.imdecode(np.frombuffer(each, np.uint8), cv2.IMREAD_COLOR) for each in jpegs)
    tiles = [tile for tile in decoded if tile is not None][: COLUMNS * ROWS]
    side = min(max(map(len, tiles), default=_SMALLEST_TILE_PX), _LARGEST_TILE_PX)
    while True:
        step = side + 1 + side // 64
        picture = np.full((ROWS * step, COLUMNS * step, 3), 255, np.uint8)
        for place, tile in enumerate(tiles):
            top, left = place // COLUMNS * step, place % COLUMNS * step
            shrunk = cv2.resize(tile, (side, side), interpolation=cv2.INTER_AREA)
            picture[top : top + side, left : left + side] = shrunk
        _, jpeg = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])
        if len(jpeg) <= most_bytes or side == _SMALLEST_TILE_PX:
            return jpeg.tobytes(), COLUMNS * step
        side = max(int(0.95 * side * math.sqrt(most_bytes / len(jpeg))), _SMALLEST_TILE_PX)
