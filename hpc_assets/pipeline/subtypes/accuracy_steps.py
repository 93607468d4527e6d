"""The accuracy steps in running order, and the tables of theirs that the report reads."""

from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Step
from hpc_assets.pipeline.subtypes.agreement import subtype_agreement
from hpc_assets.pipeline.subtypes.evaluation import subtype_evaluation
from hpc_assets.pipeline.subtypes.layout import subtype_layout
from hpc_assets.pipeline.subtypes.rna_scores import rna_scores
from hpc_assets.pipeline.subtypes.similarity import subtype_similarity
from hpc_assets.pipeline.subtypes.tables import SUBTYPE_CALLS, SUBTYPE_CLASSES, SUBTYPE_SCORES

STEPS: tuple[Step, ...] = (
    subtype_layout,
    rna_scores,
    subtype_evaluation,
    subtype_agreement,
    subtype_similarity,
)
REPORTED: tuple[Table, ...] = (
    *(SUBTYPE_CLASSES, SUBTYPE_CALLS, SUBTYPE_SCORES),
    *(*subtype_layout.writes, *rna_scores.writes, *subtype_evaluation.writes),
    *(*subtype_agreement.writes, *subtype_similarity.writes),
)
