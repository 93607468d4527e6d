"""`hpc export`."""

import typer

commands = typer.Typer()
