"""`hpc status` and `hpc trace`."""

from enum import StrEnum
from typing import Annotated

import typer

from hpc_assets.cli.options import StudyOption, opened
from hpc_assets.study.load import load_study, study_path

commands = typer.Typer()


class Format(StrEnum):
    table = "table"
    json = "json"


FormatOption = Annotated[Format, typer.Option("--format")]


@commands.command()
def status(study: StudyOption = None, output: FormatOption = Format.table) -> None:
    """Slides by status, the release, and what is stale and why."""
    from hpc_assets.cli.status import print_status
    from hpc_assets.pipeline.opening import graph_of

    given = load_study(study_path(study))
    print_status(given, graph_of(given), output == Format.json)


@commands.command()
def trace(
    patient: Annotated[str, typer.Argument(metavar="PATIENT")],
    study: StudyOption = None,
    cohort: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, each that has the patient.")
    ] = None,
    output: FormatOption = Format.table,
) -> None:
    """Follow a patient's scores back to tiles, slide files, models and runs."""
    from hpc_assets.cli.trace import print_trace

    print_trace(*opened(study), patient, cohort, output == Format.json)
