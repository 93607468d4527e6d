"""An outline file's shapes, whichever tool wrote it."""

import re
from dataclasses import replace

from hpc_assets.inputs.outlines.qupath import read_geojson
from hpc_assets.inputs.outlines.shapes import BadOutlineError, Markup
from hpc_assets.inputs.outlines.xml_formats import read_xml

MAX_VERTICES = 1_000_000
_MALFORMED = (ValueError, TypeError, AttributeError, LookupError, OverflowError, SyntaxError)


def read_markup(content: bytes) -> Markup:
    """Only shapes with at least three vertices. The format comes from the content."""
    if not content:
        raise BadOutlineError("It is empty. Copy or export it again.")
    # Each vertex opens a bracket or a tag, so they can be counted before any is parsed.
    if sum(map(content.count, b"[{<")) > MAX_VERTICES:
        raise BadOutlineError(
            f"It has over {MAX_VERTICES:,} vertices and other elements, the limit for an outline "
            "file. Export the annotations without cells or other detections, or simplify them."
        )
    is_xml = re.match(rb"[^\[{]*?<", content[:1000]) is not None
    try:
        markup = read_xml(content) if is_xml else read_geojson(content)
    except (*_MALFORMED, RecursionError) as error:
        raise BadOutlineError(
            f"It cannot be read as {'XML' if is_xml else 'GeoJSON'}: {str(error)[:200]}. "
            "Check that it is a whole outline file, or export it again."
        ) from error
    return replace(markup, shapes=[shape for shape in markup.shapes if len(shape.shell) > 2])
