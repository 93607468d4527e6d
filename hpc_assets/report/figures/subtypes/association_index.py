"""The association figures by asset, in the report's order."""

from collections.abc import Callable, Iterator

from hpc_assets.report.figures.subtypes.hazards import curve_and_hazard_drawings
from hpc_assets.report.figures.subtypes.makeup import makeup_drawings
from hpc_assets.report.figures.subtypes.traits import trait_drawings
from hpc_assets.report.results import Drawing, Results

DRAWINGS: dict[str, Callable[[Results], Iterator[Drawing]]] = {
    "subtype_traits": trait_drawings,
    "subtype_kaplan_meier": curve_and_hazard_drawings,
    "subtype_hpcs": makeup_drawings,
}
