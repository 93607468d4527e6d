"""The association steps in running order, and the tables of theirs that the report reads."""

from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Step
from hpc_assets.pipeline.subtypes.makeup import SUBTYPE_HPCS, subtype_hpcs
from hpc_assets.pipeline.subtypes.survival import subtype_kaplan_meier
from hpc_assets.pipeline.subtypes.tables import PATIENT_SUBTYPES, SUBTYPE_CLASSES
from hpc_assets.pipeline.subtypes.traits import SUBTYPE_TRAITS, subtype_traits, traits

STEPS: tuple[Step, ...] = (traits, subtype_hpcs, subtype_traits, subtype_kaplan_meier)
REPORTED: tuple[Table, ...] = (
    *(SUBTYPE_CLASSES, PATIENT_SUBTYPES, SUBTYPE_TRAITS, SUBTYPE_HPCS),
    *subtype_kaplan_meier.writes,
)
