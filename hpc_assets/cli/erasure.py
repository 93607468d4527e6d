"""`hpc gc` and `hpc withdraw`."""

import typer

commands = typer.Typer()
