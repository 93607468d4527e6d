"""Where the work runs. None of it is part of a cache key."""

import os

from pydantic import Field

from hpc_assets.study.settings import Positive, Section


class Compute(Section):
    workers: int | None = Field(None, ge=1, le=1024)
    """Processes that read slides. By default, one for each available core."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`cpu`, `cuda`, `cuda:N`, or `auto` for CUDA when present."""
    slide_time_limit_s: Positive = 1800
    """A slide that takes longer than this, twice, is quarantined."""
    checkpoint_seconds: float = Field(120, ge=0)
    """Time between training checkpoints."""

    @property
    def worker_count(self) -> int:
        # The affinity is what a batch scheduler or a container grants; macOS has none.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.workers or cores or 1
