"""A slide as Deep Zoom tiles, in its level-0 frame. Its label and macro images are never read."""

import io
import threading
from pathlib import Path

from openslide import OpenSlideError
from openslide.deepzoom import DeepZoomGenerator
from PIL import Image

from hpc_assets.slides.header import open_slide, scanned_area

TILE_PX, OVERLAP_PX = 510, 1

_MOST_SHRINK = 16
"""One tile may be made from 8,192 px square, which takes about 0.8 GB for a moment."""
_QUALITY = 85
_GREY = "#e3e6e9"


class ZoomableSlide:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._open()
        self.size, self.bounds = self._slide.dimensions, scanned_area(self._slide)
        coarsest = self._slide.level_downsamples[-1]
        self.is_too_flat = max(self.size) / coarsest > TILE_PX * _MOST_SHRINK
        """The pyramid ends so early that the smallest views cannot be made."""

    def jpeg(self, level: int, column: int, row: int) -> bytes:
        """Grey where it cannot be decoded. A `ValueError` if there is no such tile."""
        with self._lock:
            _, _, read_size = self._tiles.get_tile_coordinates(level, (column, row))
            tile = Image.new("RGB", self._tiles.get_tile_dimensions(level, (column, row)), _GREY)
            try:
                if max(read_size) <= (TILE_PX + 2 * OVERLAP_PX) * _MOST_SHRINK:
                    tile = self._tiles.get_tile(level, (column, row))
            except OpenSlideError:
                # After one error, an OpenSlide handle fails every call.
                self._slide.close()
                self._open()
        # Chroma subsampling would smear the nuclei.
        tile.save(buffer := io.BytesIO(), "jpeg", quality=_QUALITY, subsampling=0)
        return buffer.getvalue()

    def _open(self) -> None:
        self._slide = open_slide(self._path)
        self._tiles = DeepZoomGenerator(self._slide, TILE_PX, OVERLAP_PX)
