"""The Dagster code location of the study in `HPC_STUDY`, or else `./study.yaml`."""

from hpc_assets.defs.definitions import definitions

defs = definitions()
