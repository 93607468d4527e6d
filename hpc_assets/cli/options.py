"""What the commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from hpc_assets.lake.graph import Graph
    from hpc_assets.lake.store import Lake

StudyOption = Annotated[
    Path | None,
    typer.Option("--study", metavar="PATH", help="By default HPC_STUDY, then ./study.yaml."),
]


def opened(study: Path | None) -> tuple["Lake", "Graph"]:
    from hpc_assets.pipeline.opening import open_study

    return open_study(study)
