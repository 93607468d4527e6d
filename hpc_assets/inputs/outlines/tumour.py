"""An outline file's tumour, as one valid geometry in the slide's level-0 pixels."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import shapely
from shapely.affinity import translate

from hpc_assets.inputs.outlines.qupath import read_geojson
from hpc_assets.inputs.outlines.shapes import BadOutlineError, Markup, Ring, Shape
from hpc_assets.inputs.spelling import folded, listed

MAX_VERTICES = 2_000_000
MAX_SHARE_OUTSIDE = 0.05


class Canvas(NamedTuple):
    """A slide's level 0, and the corner of its scanned area, in pixels."""

    width: int
    height: int
    bounds_x: int = 0
    bounds_y: int = 0


def read_tumour(content: bytes, names: Collection[str], canvas: Canvas) -> shapely.MultiPolygon:
    markup = read_markup(content)
    tumour = tumour_of(markup.shapes, names)
    if markup.starts_at_bounds:
        tumour = translate(tumour, canvas.bounds_x, canvas.bounds_y)
    inside = _areas(tumour.intersection(shapely.box(0, 0, canvas.width, canvas.height)))
    if (outside := 1 - inside.area / tumour.area) > MAX_SHARE_OUTSIDE:
        left, top, right, bottom = tumour.bounds
        raise BadOutlineError(
            f"{outside:.1%} of the outline is off the slide, and the limit is "
            f"{MAX_SHARE_OUTSIDE:.0%}. It spans x {left:,.0f} to {right:,.0f} and y {top:,.0f} to "
            f"{bottom:,.0f}; the slide has {canvas.width:,} x {canvas.height:,} px. Check that it "
            "was drawn on this scan, and exported in pixels at full resolution."
        )
    return inside.normalize()


def read_markup(content: bytes) -> Markup:
    try:
        markup = read_geojson(content)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BadOutlineError(f"It cannot be read ({error}). Export it again.") from error
    return markup


def tumour_of(shapes: list[Shape], names: Collection[str]) -> shapely.MultiPolygon:
    wanted = set(map(folded, names))
    drawn = [shape for shape in shapes if not shape.is_negative]
    chosen = [shape for shape in drawn if wanted.intersection(map(folded, shape.names))]
    if not drawn:
        raise BadOutlineError("It has no closed shape. Draw the tumour as an area, and export it.")
    if not chosen:
        found = sorted({name for shape in drawn for name in shape.names})
        raise BadOutlineError(
            f"No class, group or layer is named {listed(names)}. It has {listed(found)}. "
            "List those that are tumour in `subtyping.tumour`."
        )
    negatives = [shape for shape in shapes if shape.is_negative]
    tumour = _areas(shapely.union_all(list(_without(chosen, negatives))))
    if not tumour.area:
        raise BadOutlineError(
            "Its tumour has no area, once holes and negative regions are cut out. Draw it again."
        )
    return tumour


def _without(chosen: list[Shape], negatives: list[Shape]) -> Iterator[shapely.Geometry]:
    by_layer = defaultdict(list)
    for shape in negatives:
        by_layer[shape.layer].append(_enclosed(shape.shell))
    for shape in chosen:
        cuts = [*map(_enclosed, shape.holes), *by_layer[shape.layer]]
        yield _enclosed(shape.shell).difference(shapely.union_all(cuts))


def _enclosed(ring: Ring) -> shapely.Geometry:
    if len(ring) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.Polygon(ring), method="structure", keep_collapsed=False)


def _areas(geometry: shapely.Geometry) -> shapely.MultiPolygon:
    """Without the points and lines that are left where shapes only touch."""
    return shapely.MultiPolygon([part for part in shapely.get_parts(geometry) if part.area])
