"""The accuracy figures by asset, in the report's order."""

from collections.abc import Callable, Iterator
from itertools import chain

from hpc_assets.report.figures.subtypes.auc import auc_drawings, comparison_drawings
from hpc_assets.report.figures.subtypes.confusion import confusion_drawings
from hpc_assets.report.figures.subtypes.cosines import cosine_drawings
from hpc_assets.report.figures.subtypes.layout import layout_drawings
from hpc_assets.report.figures.subtypes.roc import roc_drawings
from hpc_assets.report.figures.subtypes.score_bars import bar_drawings
from hpc_assets.report.figures.subtypes.sections import section_drawings
from hpc_assets.report.results import Drawing, Results

DRAWINGS: dict[str, Callable[[Results], Iterator[Drawing]]] = {
    "subtype_evaluation": lambda results: chain(
        auc_drawings(results),
        roc_drawings(results),
        confusion_drawings(results),
        comparison_drawings(results),
    ),
    "subtype_agreement": section_drawings,
    "subtype_layout": layout_drawings,
    "subtype_similarity": lambda results: chain(bar_drawings(results), cosine_drawings(results)),
}
