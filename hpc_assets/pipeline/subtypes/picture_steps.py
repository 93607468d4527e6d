"""The picture steps in running order, and the tables of theirs that the report reads."""

from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Step
from hpc_assets.pipeline.subtypes import gallery, overlays, tables

STEPS: tuple[Step, ...] = (overlays.subtype_overlays, gallery.subtype_gallery)
REPORTED: tuple[Table, ...] = (
    *(tables.SUBTYPE_CLASSES, tables.SUBTYPE_CALLS, overlays.SUBTYPE_OVERLAYS),
    *(gallery.SUBTYPE_GALLERY, gallery.SUBTYPE_ATTRIBUTIONS),
)
