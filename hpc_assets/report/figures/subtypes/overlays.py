"""Slides beside their calls: colour for class and opacity for confidence."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.report.figures.colours import FAINT, INK, MUTED, subtype_colours
from hpc_assets.report.figures.fonts import SMALL, shortened
from hpc_assets.report.figures.listing import by_cohort, drawing
from hpc_assets.report.figures.numbers import counted
from hpc_assets.report.figures.sheet import LEFT, RIGHT, Floats, Heading, Sheet
from hpc_assets.report.results import Drawing, Results
from hpc_assets.slides.stain import Pixels
from hpc_assets.subtypes.pictures import from_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SLIDES_PER_FIGURE = 8
# At chance and at certainty. The least still shows where tiles lie, and the most the tissue.
_OPACITY = (0.2, 0.9)
_GUTTER, _SEAM = 0.3, 0.06
_KEYS_ACROSS = 4


def overlay_drawings(results: Results) -> Iterator[Drawing]:
    classes = results.read("subtype_classes").sort("position")["subtype"].to_list()
    slides = results.read("subtype_overlays").join(
        results.read("subtype_calls"), ["cohort", "slide_id"]
    )
    for cohort, rows in by_cohort(results, slides):
        pages = list(rows.sort("position").iter_slices(_SLIDES_PER_FIGURE))
        for number, page in enumerate(pages, 1):
            part = f", part {number}" if len(pages) > 1 else ""
            yield drawing(
                results,
                partial(draw_overlays, page, classes),
                name=f"subtype_overlays_{cohort}{part}",
                title=f"Subtypes across slides of {cohort}{part}",
                subtitle="From the most uniform slide to the most mixed",
                caption="Each slide's tissue tiles, and beside them the most probable class at "
                "each point, where overlapping tiles are averaged. The more opaque the colour, the "
                "higher that probability. Plain grey tissue was not scored. The slides lie at even "
                "ranks of entropy, whether their calls are right or wrong.",
            )


def draw_overlays(slides: pl.DataFrame, classes: Sequence[str], *, heading: Heading) -> Figure:
    """`slides` has the columns of `subtype_overlays` and `subtype_calls`."""
    sheet, across = Sheet(heading), min(2, slides.height)
    _key(sheet, classes)
    pitch = (RIGHT - LEFT + _GUTTER) / across
    for row in slides.iter_slices(across):
        sheet.y += max(
            _slide(sheet, slide, classes, LEFT + at * pitch, pitch - _GUTTER)
            for at, slide in enumerate(row.to_dicts())
        )
    return sheet.finish()


def tinted(
    tissue: Pixels, positions: NDArray[np.uint8], confidence: Floats, classes: Sequence[str]
) -> Pixels:
    """The tissue turns a light grey, since pink and purple would shift the classes' colours."""
    colours = [list(bytes.fromhex(colour[1:])) for colour in subtype_colours(classes).values()]
    palette = np.array([(0, 0, 0), *colours], np.float32)
    opacity = np.interp(confidence, (1 / len(classes), 1), _OPACITY) * (positions > 0)
    grey = 255 - 0.7 * (255 - tissue.mean(axis=2, keepdims=True, dtype=np.float32))
    mixed = grey + opacity[..., None].astype(np.float32) * (palette[positions] - grey)
    return np.asarray(mixed.round(), np.uint8)


def _key(sheet: Sheet, classes: Sequence[str]) -> None:
    ramp, pitch = np.linspace(1 / len(classes), 1, 32)[None], (RIGHT - LEFT) / _KEYS_ACROSS
    glass = np.full((*ramp.shape, 3), 255, np.uint8)
    for at, name in enumerate(classes):
        x, y = LEFT + at % _KEYS_ACROSS * pitch, sheet.y + at // _KEYS_ACROSS * 0.22
        shades = tinted(glass, np.full(ramp.shape, at + 1, np.uint8), ramp, classes)
        sheet.axes(x, 0.6, 0.15, y, bare=True).imshow(shades, aspect="auto", interpolation="none")
        sheet.text(x + 0.68, y + 0.075, name, room=pitch - 0.8)
    note = f"Each bar runs from a probability of 1/{len(classes)}, which is chance, to 1."
    sheet.text(LEFT, y + 0.3, note, size=SMALL, colour=MUTED)
    sheet.y = y + 0.45


def _slide(
    sheet: Sheet, slide: Mapping[str, Any], classes: Sequence[str], left: float, width: float
) -> float:
    """Returns the height that it took."""
    tissue, positions = from_text(slide["tissue_jpeg"]), from_text(slide["class_png"])
    overlay = tinted(tissue, positions, from_text(slide["confidence_png"]) / 255, classes)
    side, top = (width - _SEAM) / 2, sheet.y + 0.42
    inches_per_px = side / max(positions.shape)
    high, wide = (px * inches_per_px for px in positions.shape)
    for x, picture in ((left, tissue), (left + side + _SEAM, overlay)):
        sheet.box(x - 0.01, top - 0.01, side + 0.02, high + 0.02, "white", FAINT)
        axes = sheet.axes(x + (side - wide) / 2, wide, high, top, bare=True)
        axes.imshow(picture, aspect="auto")

    label = slide["label"] or ("unclassified" if slide["label_status"] == "unclassified" else None)
    by_forest = " by the forest" if slide["called_by"] == "forest" else ""
    room = width / 2 - 1
    call = f"Called {shortened(slide['call'], room)}{by_forest}"
    call += f"; labelled {shortened(label, room)}" if label else ""
    sheet.text(left, sheet.y + 0.1, slide["slide_id"], bold=True, room=width)
    sheet.text(left, sheet.y + 0.28, call, room=width)
    below = top + high + 0.13
    facts = f"{counted(slide['n_tiles'], 'tile')}, entropy {slide['entropy']:.2f} bits"
    sheet.text(left + width, below, facts, size=SMALL, colour=MUTED, ha="right")
    _scale_bar(sheet, left, below, side / 3, slide["mpp"] * slide["downsample"] / inches_per_px)
    return float(below + 0.2 - sheet.y)


def _scale_bar(sheet: Sheet, x: float, y: float, room: float, um_per_inch: float) -> None:
    decade = 10.0 ** math.floor(math.log10(room * um_per_inch))
    um = decade * max((n for n in (2, 5) if n * decade <= room * um_per_inch), default=1)
    end = x + um / um_per_inch
    sheet.plot([x, end], [y, y], {"color": INK, "lw": 2, "solid_capstyle": "butt"})
    sheet.text(end + 0.06, y, f"{um:g} µm" if um < 1000 else f"{um / 1000:g} mm", size=SMALL)
