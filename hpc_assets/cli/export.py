"""`hpc export`."""

from pathlib import Path
from typing import Annotated

import typer

from hpc_assets.cli.options import StudyOption, opened
from hpc_assets.errors import StudyError

commands = typer.Typer()

_KINDS = "`features`, `anndata`, `release`, or the name of a table or a ready query."


@commands.command()
def export(
    kind: Annotated[str, typer.Argument(metavar="KIND", help=_KINDS)],
    out: Annotated[
        Path, typer.Option(metavar="PATH", help="The file to write or, for `features`, the folder.")
    ],
    study: StudyOption = None,
    cohort: Annotated[str | None, typer.Option(metavar="NAME", help="Only this cohort.")] = None,
    release: Annotated[
        str | None, typer.Option(metavar="NAME", help="For `release`. By default the served one.")
    ] = None,
) -> None:
    """Write features, AnnData, a bundle of models, or a table as CSV, TSV, Parquet or Excel."""
    from hpc_assets.export.destination import refuse_protected
    from hpc_assets.export.kinds import KINDS
    from hpc_assets.export.request import Request

    known = KINDS[kind]
    for option, value in {"--cohort": cohort, "--release": release}.items():
        if value is not None and option not in known.options:
            raise StudyError(f"`hpc export {kind}` takes no {option}. Take it away.")
    lake, graph = opened(study)
    if cohort is not None and cohort not in (cohorts := graph.study.cohorts):
        raise StudyError(f"There is no cohort '{cohort}'. Choose from: {', '.join(cohorts)}.")
    request = Request(out.expanduser().absolute(), cohort, release)
    refuse_protected(request.out, graph.study)
    with lake.in_use():
        known.write(lake, graph, request)
