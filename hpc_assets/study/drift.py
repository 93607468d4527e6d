"""How readily a slide or a batch is called unlike the training slides."""

from pydantic import Field

from hpc_assets.study.settings import Section


class Drift(Section):
    slide_level: float = Field(0.02, ge=1e-6, le=0.5)
    """Flag about this share of slides that are like the training slides, over all measures."""
    batch_level: float = Field(0.01, ge=1e-6, le=0.5)
    """The same for whole batches."""
