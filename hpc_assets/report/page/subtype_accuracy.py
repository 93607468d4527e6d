"""What `subtype_accuracy.html` shows."""

from typing import Any

from hpc_assets.report.results import Results


def subtype_accuracy(results: Results) -> dict[str, Any]:
    return {}
