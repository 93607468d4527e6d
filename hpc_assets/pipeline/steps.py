"""Every step, in running order. Neighbours with the same partitions share a Dagster run."""

from hpc_assets.pipeline.atlas import atlas, tile_hpcs
from hpc_assets.pipeline.compositions import hpc_compositions, training_compositions
from hpc_assets.pipeline.cox import cox_model, model_selection
from hpc_assets.pipeline.embeddings import embeddings, training_embeddings
from hpc_assets.pipeline.encoder import encoder
from hpc_assets.pipeline.folds import folds
from hpc_assets.pipeline.intake import cohorts, outcomes, patients, slides
from hpc_assets.pipeline.risk import evaluation, risk_scores
from hpc_assets.pipeline.tiles import tiles, training_tiles
from hpc_assets.pipeline.training_set import training_set

INPUT_STEPS = (slides, patients, outcomes)
STEPS = (
    cohorts,
    *INPUT_STEPS,
    tiles,
    training_set,
    folds,
    training_tiles,
    encoder,
    training_embeddings,
    embeddings,
    atlas,
    training_compositions,
    model_selection,
    cox_model,
    tile_hpcs,
    hpc_compositions,
    risk_scores,
    evaluation,
)
