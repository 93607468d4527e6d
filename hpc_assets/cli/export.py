"""`hpc export`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpc_assets.cli.options import StudyOption, opened
from hpc_assets.errors import StudyError
from hpc_assets.export.request import Request

if TYPE_CHECKING:
    from hpc_assets.lake.graph import Graph
    from hpc_assets.lake.store import Lake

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
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="The value of $NAME in a ready query."),
    ] = None,
) -> None:
    """Write features, AnnData, a bundle of models, or a table as CSV, TSV, Parquet or Excel."""
    from hpc_assets.export.destination import refuse_protected
    from hpc_assets.export.kinds import KINDS, Kind

    name = kind.strip().lower()
    known = KINDS.get(name) or Kind(partial(_export_table, name), ("--cohort", "--set"))
    for option, value in {"--cohort": cohort, "--release": release, "--set": assignments}.items():
        if value and option not in known.options:
            raise StudyError(f"`hpc export {name}` takes no {option}. Take it away.")
    lake, graph = opened(study)
    if cohort is not None and cohort not in (cohorts := graph.study.cohorts):
        raise StudyError(f"There is no cohort '{cohort}'. Choose from: {', '.join(cohorts)}.")
    request = Request(out.expanduser().absolute(), cohort, release, assignments or ())
    refuse_protected(request.out, graph.study)
    with lake.in_use():
        known.write(lake, graph, request)


def _export_table(name: str, lake: "Lake", graph: "Graph", request: Request) -> None:
    from hpc_assets.cli.query import catalog_of, query_named, table_names
    from hpc_assets.export.kinds import KINDS
    from hpc_assets.export.tables import export_rows

    with catalog_of(lake, graph) as db:
        query = query_named(db, name, request.assignments, KINDS)
        export_rows(query.of_cohort(request.cohort) if request.cohort else query, request.out)
        if f"final.{name}" in table_names(db):
            print(
                f"{name} has every fold and resolution, whose HPC numbers do not compare. "
                f"`hpc export final.{name}` gives the reported ones alone."
            )
