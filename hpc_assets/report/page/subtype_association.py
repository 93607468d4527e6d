"""What `subtype_association.html` shows."""

from typing import Any

from hpc_assets.report.results import Results


def subtype_association(results: Results) -> dict[str, Any]:
    return {}
