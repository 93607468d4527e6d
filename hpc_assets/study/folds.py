"""How the pinned patients are divided into cross-validation folds."""

from typing import Literal

from pydantic import Field

from hpc_assets.study.settings import Section
from hpc_assets.study.tables import TableSource

MOST_FOLDS = 20


class Folds(Section):
    count: int = Field(5, ge=2, le=MOST_FOLDS)
    """Number of patient folds."""
    by: Literal["patient", "site"] = "patient"
    """Hold out single patients, or whole sites."""
    # It is never serialised, so its path is in no key, release or bundle. The models' keys hold
    # the folds that it gave.
    file: TableSource | None = Field(None, exclude=True)
    """Table of `patient_id` and `fold`, such as [published folds](inputs.md#published-folds)."""
