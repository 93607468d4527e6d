"""The `hpc` command."""
