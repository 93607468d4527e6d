"""`hpc gc` and `hpc withdraw`."""

from typing import Annotated

import typer

from hpc_assets.cli.options import StudyOption, opened

commands = typer.Typer()

_DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would go, and change nothing.")]


@commands.command()
def gc(
    study: StudyOption = None,
    dry_run: _DryRun = False,
    keep_days: Annotated[
        float,
        typer.Option(min=0, metavar="N", help="Keep what was in use within this many days."),
    ] = 7,
    drop_release: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Give up this release for good. It may be repeated."),
    ] = None,
) -> None:
    """Free the files that no kept release and no recent catalog needs."""
    from hpc_assets.cli.gc import collect_garbage

    collect_garbage(*opened(study), keep_days, drop_release or (), dry_run)


@commands.command()
def withdraw(
    patient: Annotated[str, typer.Argument(metavar="PATIENT")],
    study: StudyOption = None,
    cohort: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Needed if two cohorts have this id. It may be repeated."
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    dry_run: _DryRun = False,
) -> None:
    """Remove a patient's rows and pixels from the whole lake, for good."""
    from hpc_assets.cli.withdraw import withdraw_patient
    from hpc_assets.study.load import load_study, study_path

    withdraw_patient(load_study(study_path(study)), patient, cohort or (), yes, dry_run)
