"""The steps that join the science to the lake. Nothing here imports Dagster."""
