"""The training slides, summed up for the drift checks."""

import polars as pl
from safetensors.numpy import load, save

from hpc_assets.drift.optimism import without_optimism
from hpc_assets.drift.reference import FEWEST_PATIENTS, Reference, learn_reference
from hpc_assets.errors import Problem
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.drift.tiles import DRIFT_TILES, PLACING, VERSION, place_slides, read_sample
from hpc_assets.pipeline.hpcs.artefact_filter import TRAINING_TILE_ARTEFACTS
from hpc_assets.pipeline.hpcs.atlas import ATLAS, ATLAS_TILES
from hpc_assets.pipeline.images.embeddings import TRAINING_EMBEDDINGS
from hpc_assets.pipeline.images.tiles import TRAINING_TILING
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET
from hpc_assets.pipeline.models.cox import chosen_resolution

_MOST_SLIDES = 2000
_CHECK = "drift_has_a_reference"

TRAINING_DRIFT_TILES = DRIFT_TILES.again(
    "training_drift_tiles", f"The same for the pinned slides, or for {_MOST_SLIDES:,} of them."
)
DRIFT_REFERENCE = Table(
    "drift_reference",
    "The numbers of tiles at which a slide can be compared with the training slides. Its model "
    "file holds their centre and spread at each, and names no slide or patient.",
    (
        Column("n_compared", "INTEGER", "Tiles taken from each slide."),
        Column("n_slides", "INTEGER", "Training slides with that many clean tiles."),
        c.N_PATIENTS,
    ),
    key=("n_compared",),
)


@Step(
    group="fit",
    writes=(TRAINING_DRIFT_TILES,),
    reads=(TRAINING_TILING, TRAINING_EMBEDDINGS, TRAINING_TILE_ARTEFACTS, *PLACING),
    only_fold="all",
    version=VERSION,
)
def training_drift_tiles(work: Work) -> None:
    """A sample of each pinned slide's tiles, placed in the atlas without their patient's."""
    # The order of the hashes is a random one.
    tiling = work.read(TRAINING_TILING).filter(status="done").sort("sha256").head(_MOST_SLIDES)
    embeddings, flags = work.shards(TRAINING_EMBEDDINGS), work.shards(TRAINING_TILE_ARTEFACTS)
    work.write_shards(TRAINING_DRIFT_TILES, place_slides(work, tiling, embeddings, flags))


@Step(
    group="fit",
    writes=(DRIFT_REFERENCE,),
    reads=(TRAINING_DRIFT_TILES, *PLACING),
    only_fold="all",
    checks={_CHECK: f"At least {FEWEST_PATIENTS} training patients have clean tiles."},
    version=2,
)
def drift_reference(work: Work) -> None:
    """What is usual among the training slides in stain, distance, vote share and composition."""
    shards, samples, patients, in_atlas = work.shards(TRAINING_DRIFT_TILES), [], [], []
    sampled = dict(work.read(ATLAS_TILES).group_by("slide_id").agg("tile_id").rows())
    pinned = work.read(TRAINING_SET).sort("sha256")
    for slide_id, patient_id in pinned.select("slide_id", "patient_id").rows():
        if slide_id in shards and len((sample := read_sample(shards[slide_id])).hpc):
            samples.append(sample)
            patients.append(patient_id)
            ids = read_files([shards[slide_id]], "tile_id").to_series()
            in_atlas.append(ids.is_in(sampled.get(slide_id, [])).to_numpy())
    samples, vote_error = without_optimism(samples, in_atlas)
    hpc_count = work.read(ATLAS).filter(pl.col("resolution") == chosen_resolution(work)).height
    reference = learn_reference(samples, patients, hpc_count, vote_error)
    rows = [
        (size, len(reference.at(size, "distance")), int(reference.at(size, "patients").item()))
        for size in reference.sizes
    ]
    if not rows:
        message = (
            f"{len(set(patients))} training patients have clean tiles, and the drift checks need "
            f"{FEWEST_PATIENTS}, so no slide is flagged. Add patients, and `hpc run --refit`."
        )
        work.report(_CHECK, Problem(work.cohort, message))
    work.write(DRIFT_REFERENCE, DRIFT_REFERENCE.from_rows(rows), save(dict(reference.arrays)))


def read_reference(work: Work) -> Reference:
    return Reference(load(work.model(DRIFT_REFERENCE)) if work.only(DRIFT_REFERENCE).rows else {})
