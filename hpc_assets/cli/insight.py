"""`hpc status` and `hpc trace`."""

import typer

commands = typer.Typer()
