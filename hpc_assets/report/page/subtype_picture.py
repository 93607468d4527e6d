"""What `subtype_picture.html` shows."""

from typing import Any

from hpc_assets.report.results import Results


def subtype_picture(results: Results) -> dict[str, Any]:
    return {}
