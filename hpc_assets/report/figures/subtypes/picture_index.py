"""The picture figures by asset, in the report's order."""

from collections.abc import Callable, Iterator

from hpc_assets.report.figures.subtypes import overlays, top_tiles
from hpc_assets.report.results import Drawing, Results

DRAWINGS: dict[str, Callable[[Results], Iterator[Drawing]]] = {
    "subtype_overlays": overlays.overlay_drawings,
    "subtype_gallery": top_tiles.top_tile_drawings,
}
