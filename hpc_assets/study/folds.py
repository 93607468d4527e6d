"""How the pinned patients are divided into cross-validation folds."""

from typing import Literal

from pydantic import Field

from hpc_assets.study.settings import Section


class Folds(Section):
    count: int = Field(5, ge=2, le=20)
    """Number of patient folds."""
    by: Literal["patient", "site"] = "patient"
    """Hold out single patients, or whole sites."""
