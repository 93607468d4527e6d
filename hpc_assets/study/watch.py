"""Settings for taking in new slides unattended."""

from pydantic import Field

from hpc_assets.study.settings import Section


class Watch(Section):
    enabled: bool = True
    """While `hpc ui` runs, score new and changed slides as they arrive."""
    interval_seconds: int = Field(60, ge=1)
    """Time between two looks at the files."""
    settle_seconds: float = Field(120, ge=0)
    """The sensor and the schedule take a file as whole once it has not changed for this long."""
    max_removed: int = Field(10, ge=0)
    """Any run stops when more slides than this have left a cohort, as when a disk is unmounted."""
