"""The subtype figures by asset, in the report's order."""

from collections.abc import Callable, Iterator
from itertools import chain

from hpc_assets.report.figures.subtypes import (
    auc,
    confusion,
    cosines,
    hazards,
    layout,
    makeup,
    overlays,
    roc,
    score_bars,
    sections,
    top_tiles,
    training,
    traits,
)
from hpc_assets.report.results import Drawing, Results

DRAWINGS: dict[str, Callable[[Results], Iterator[Drawing]]] = {
    "subtype_model": training.training_drawings,
    "subtype_evaluation": lambda results: chain(
        auc.auc_drawings(results),
        roc.roc_drawings(results),
        confusion.confusion_drawings(results),
        auc.comparison_drawings(results),
    ),
    "subtype_agreement": sections.section_drawings,
    "subtype_layout": layout.layout_drawings,
    "subtype_similarity": lambda results: chain(
        score_bars.bar_drawings(results), cosines.cosine_drawings(results)
    ),
    "subtype_overlays": overlays.overlay_drawings,
    "subtype_gallery": top_tiles.top_tile_drawings,
    "subtype_traits": traits.trait_drawings,
    "subtype_kaplan_meier": hazards.curve_and_hazard_drawings,
    "subtype_hpcs": makeup.makeup_drawings,
}
