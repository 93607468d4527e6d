"""The association steps in running order, and the tables of theirs that the report reads."""

from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Step

STEPS: tuple[Step, ...] = ()
REPORTED: tuple[Table, ...] = ()
