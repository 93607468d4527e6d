"""An outline file's tumour, as one valid geometry in the slide's level-0 pixels."""

from collections.abc import Collection, Iterator

import shapely
from shapely.affinity import translate

from hpc_assets.inputs.outlines.canvas import Canvas
from hpc_assets.inputs.outlines.reading import read_markup
from hpc_assets.inputs.outlines.shapes import BadOutlineError, Ring, Shape
from hpc_assets.inputs.spelling import folded, listed

MAX_SHARE_OUTSIDE = 0.05


def read_tumour(content: bytes, names: Collection[str], canvas: Canvas) -> shapely.MultiPolygon:
    """Cut to the slide, and in a normal form, so that equal areas give equal bytes."""
    markup = read_markup(content)
    try:
        tumour = translate(tumour_of(markup.shapes, names), *canvas.origin(markup))
        inside = _areas(tumour.intersection(shapely.box(0, 0, canvas.width, canvas.height)))
    except shapely.GEOSException as error:
        raise BadOutlineError(f"Its shapes cannot be joined ({error}). Simplify them.") from error
    if (outside := 1 - inside.area / tumour.area) > MAX_SHARE_OUTSIDE:
        left, top, right, bottom = tumour.bounds
        raise BadOutlineError(
            f"{outside:.1%} of the outline is off the slide, and the limit is "
            f"{MAX_SHARE_OUTSIDE:.0%}. It spans x {left:,.0f} to {right:,.0f} and y {top:,.0f} to "
            f"{bottom:,.0f}; the slide has {canvas.width:,} x {canvas.height:,} px. Check that it "
            "was drawn on this scan, and exported in pixels at full resolution."
        )
    return inside.normalize()


def tumour_of(shapes: list[Shape], names: Collection[str]) -> shapely.MultiPolygon:
    wanted = set(map(folded, names))
    drawn = [shape for shape in shapes if not shape.is_negative]
    chosen = [shape for shape in drawn if wanted.intersection(map(folded, shape.names))]
    if not drawn:
        raise BadOutlineError("It encloses no area. Draw round the tumour, and export it again.")
    if not chosen:
        # JSON can hold half of a surrogate pair, which UTF-8 cannot.
        found = {name.encode(errors="replace").decode() for shape in drawn for name in shape.names}
        raise BadOutlineError(
            f"No class, group or layer is named as tumour ({listed(names)}). It has "
            f"{listed(sorted(found), 30)}. List those that are tumour in `subtyping.tumour`."
        )
    negatives = [shape for shape in shapes if shape.is_negative]
    parts = _without(chosen, negatives, {shape.layer for shape in drawn})
    tumour = _areas(shapely.union_all(list(parts)))
    if tumour.area < 1:
        raise BadOutlineError(
            "Its tumour covers less than a pixel, once holes and negative regions are cut out. "
            "Check that it is in pixels, or draw it again."
        )
    return tumour


def _without(
    chosen: list[Shape], negatives: list[Shape], drawn_layers: set[int]
) -> Iterator[shapely.Geometry]:
    """A negative shape cuts its own layer or, if that has nothing to cut, every layer."""
    tree = shapely.STRtree([_enclosed(shape.shell) for shape in negatives])
    for shape in chosen:
        area, cuts = _enclosed(shape.shell), list(map(_enclosed, shape.holes))
        for near in tree.query(area):
            layer, cut = negatives[near].layer, tree.geometries[near]
            is_island = cut.contains_properly(area)
            if (layer == shape.layer or layer not in drawn_layers) and not is_island:
                cuts.append(cut)
        yield area.difference(shapely.union_all(cuts)) if cuts else area


def _enclosed(ring: Ring) -> shapely.Geometry:
    """All that the ring winds round. `buffer(0)` would drop one half of a bow tie."""
    if len(ring) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.Polygon(ring), method="structure", keep_collapsed=False)


def _areas(geometry: shapely.Geometry) -> shapely.MultiPolygon:
    """Without the points and lines that are left where shapes only touch."""
    return shapely.MultiPolygon([part for part in shapely.get_parts(geometry) if part.area])
