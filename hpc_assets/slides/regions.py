"""Which tiles of a grid lie in a region of the slide."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from hpc_assets.slides.grid import Grid


@dataclass(frozen=True)
class Region:
    wkb: Path
    """A polygon or several, in level-0 pixels."""
    min_inside: float

    def covers(self, grid: Grid) -> NDArray[np.bool_]:
        return share_inside(shapely.from_wkb(self.wkb.read_bytes()), grid) >= self.min_inside - 1e-9


def share_inside(region: shapely.Geometry, grid: Grid) -> NDArray[np.float64]:
    """Of each tile's area, by row and column."""
    shares = np.zeros((len(grid.rows), len(grid.columns)))
    lefts = grid.left + np.array(grid.columns) * grid.stride
    for at, row in enumerate(grid.rows if len(lefts) else ()):
        top = grid.top + row * grid.stride
        boxes = shapely.box(lefts, top, lefts + grid.size, top + grid.size)
        # Cut to the row first, so that each tile meets few of the outline's vertices.
        strip = region.intersection(shapely.box(*shapely.total_bounds(boxes)))
        shares[at] = shapely.area(shapely.intersection(boxes, strip)) / grid.size**2
    return shares


def union_of_tiles(x: NDArray[np.int64], y: NDArray[np.int64], size: NDArray[np.int64]) -> bytes:
    """As WKB."""
    return bytes(shapely.union_all(shapely.box(x, y, x + size, y + size)).wkb)
