"""The pipeline's steps as Dagster assets, checks and jobs."""

from hpc_assets.memory import tune_memory

tune_memory()
