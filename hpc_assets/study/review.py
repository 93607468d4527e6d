"""Settings of `hpc review`."""

from typing import Annotated

from pydantic import Field, field_validator

from hpc_assets.inputs.spelling import plain_name
from hpc_assets.study.settings import Section


class Review(Section):
    tissues: tuple[Annotated[str, Field(min_length=1, max_length=45)], ...] = Field(
        (
            *("tumour epithelium", "dysplastic epithelium", "healthy mucosa", "stroma"),
            *("immune cells", "muscle", "mucin", "necrosis", "fat", "vessels and blood", "other"),
        ),
        min_length=2,
        max_length=30,
    )
    """The tissues among which assessors share out each HPC."""
    questions: int = Field(50, ge=1, le=500)
    """Questions about each HPC in the odd-one-out test."""

    @field_validator("tissues")
    @classmethod
    def _can_title_columns(cls, tissues: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(map(plain_name, tissues)) - {""}) < len(tissues):
            raise ValueError("each tissue needs a name of its own, in letters or digits")
        return tissues
