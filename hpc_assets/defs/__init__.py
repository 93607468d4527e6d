"""The pipeline's steps as Dagster assets, checks and jobs."""
