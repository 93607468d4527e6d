"""What `hpc export` is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    out: Path
    cohort: str | None = None
    release: str | None = None
    assignments: Sequence[str] = ()
    assessor: str | None = None
