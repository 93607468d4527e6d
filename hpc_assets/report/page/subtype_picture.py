"""What `subtype_picture.html` shows."""

from typing import Any

from hpc_assets.report.results import Results
from hpc_assets.subtypes.completeness import POINTS, TOLERANCE, is_complete


def subtype_picture(results: Results) -> dict[str, Any]:
    sums = results.read("subtype_attributions")["attributed", "log_odds", "baseline_log_odds"]
    return {
        "has_tiles": not sums.is_empty(),
        "rough_maps": sum(not is_complete(total, end - start) for total, end, start in sums.rows()),
        "points": POINTS,
        "tolerance": TOLERANCE,
    }
