"""Leiden clusters of sampled training tiles, and every tile's HPC by their vote."""

from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray
from safetensors.numpy import load, save

from hpc_assets.errors import Problem
from hpc_assets.lake.files import digest
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.lake.store import count_rows
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.embeddings import EMBEDDINGS, TRAINING_EMBEDDINGS, read_vectors
from hpc_assets.pipeline.folds import FOLDS, without_held_out
from hpc_assets.pipeline.sampling import sample_rows
from hpc_assets.pipeline.training_set import TRAINING_SET
from hpc_assets.progress import progress

if TYPE_CHECKING:
    from hpc_assets.atlas.voting import Voter

VOTE_VERSION = 1
_FEWEST_NEIGHBOURS = 2

ATLAS = Table(
    "atlas",
    "The HPCs of each fold and resolution.",
    (c.FOLD, c.RESOLUTION, c.HPC, Column("n_tiles", "BIGINT", "Sampled tiles in the HPC.")),
    key=("fold", "resolution", "hpc"),
)
TILE_HPCS = Table(
    "tile_hpcs",
    "Every tile's HPC, in each fold and at each resolution.",
    (
        c.COHORT,
        c.FOLD,
        c.RESOLUTION,
        c.SLIDE_ID,
        c.TILE_ID,
        c.HPC,
        Column("vote_share", "FLOAT", "Share of the tile's nearest sampled tiles in that HPC."),
    ),
    key=("cohort", "fold", "resolution", "slide_id", "tile_id"),
)


@Step(
    group="fit",
    writes=(ATLAS,),
    reads=(TRAINING_EMBEDDINGS, TRAINING_SET, FOLDS),
    partitioned_by=("fold",),
    settings=("atlas.tiles", "atlas.neighbours", "atlas.resolutions", "atlas.iterations", "seed"),
    checks={"sample_is_large_enough": "The sample has at least ten times K tiles."},
)
def atlas(work: Work) -> None:
    """HPCs: Leiden clusters of a neighbour graph of tiles, without the fold's own patients."""
    from hpc_assets.atlas.clustering import cluster_sample

    settings, z = work.study.atlas, _sample(work)
    if len(z) <= _FEWEST_NEIGHBOURS:
        message = f"The other folds have {len(z)} tiles, so this one has no HPCs. Add patients."
        work.report("sample_is_large_enough", Problem(f"fold {work.fold}", message))
        work.write(ATLAS, ATLAS.empty())
        return
    # With K near the sample's size, the largest cluster would win every vote.
    neighbours = min(settings.neighbours, max(_FEWEST_NEIGHBOURS, len(z) // 10))
    if neighbours < settings.neighbours:
        message = (
            f"The sample has {len(z):,} tiles, so K is {neighbours}, not {settings.neighbours}. "
            "Add slides, or lower atlas.neighbours."
        )
        work.report("sample_is_large_enough", Problem(f"fold {work.fold}", message))
    labels = cluster_sample(
        z, neighbours, settings.resolutions, settings.iterations, work.study.seed
    )
    sizes = [
        (resolution, hpc, size)
        for resolution, column in zip(settings.resolutions, labels.T, strict=True)
        for hpc, size in enumerate(np.bincount(column).tolist())
    ]
    work.facts |= {"sampled_tiles": len(z), "neighbours": neighbours}
    model = save({"z": z, "labels": labels, "neighbours": np.array([neighbours])})
    work.write(ATLAS, pl.DataFrame(sizes, ["resolution", "hpc", "n_tiles"], orient="row"), model)


@Step(
    group="apply",
    writes=(TILE_HPCS,),
    reads=(EMBEDDINGS, ATLAS),
    partitioned_by=("cohort", "fold"),
    version=VOTE_VERSION,
)
def tile_hpcs(work: Work) -> None:
    """Each tile's HPC: the majority of its K nearest tiles in the atlas."""
    work.write_shards(TILE_HPCS, label_slides(work, work.shards(EMBEDDINGS)))


def label_slides(work: Work, embeddings: dict[str, Path]) -> dict[str, Path]:
    resolutions = work.read(ATLAS)["resolution"].unique().sort().to_numpy()
    if not len(resolutions):
        return {}
    load_voter = cache(partial(_load_voter, work))

    def vote(shard: Path) -> pl.DataFrame:
        ids, z = read_vectors(shard)
        hpc, vote_share = load_voter()(z)
        return pl.DataFrame(
            {
                "resolution": np.tile(resolutions, len(ids)),
                "tile_id": ids.to_numpy().repeat(len(resolutions)),
                "hpc": hpc.ravel(),
                "vote_share": vote_share.ravel(),
            }
        )

    return {
        slide_id: work.lake.shard(
            TILE_HPCS,
            digest(VOTE_VERSION, work.only(ATLAS).key, work.lake.shard_key(shard)),
            {"cohort": work.cohort, "fold": work.fold, "slide_id": slide_id},
            partial(vote, shard),
        )
        for slide_id, shard in progress(embeddings.items(), len(embeddings), "Labelling slides")
    }


def _sample(work: Work) -> NDArray[np.float32]:
    allowed = without_held_out(work, work.read(TRAINING_SET)).sort("sha256")
    by_slide = work.shards(TRAINING_EMBEDDINGS)
    # In order of content, so that file names do not decide the sample.
    shards = [by_slide[slide_id] for slide_id in allowed["slide_id"] if slide_id in by_slide]
    seed = [work.study.seed, work.study.fold_names.index(work.fold)]
    rows = sample_rows([count_rows([shard]) for shard in shards], work.study.atlas.tiles, seed)
    chosen = progress(zip(shards, rows, strict=True), len(shards), "Sampling slides")
    parts = [read_vectors(shard)[1][some] for shard, some in chosen if len(some)]
    return np.concatenate(parts) if parts else np.empty((0, 0), np.float32)


def _load_voter(work: Work) -> "Voter":
    from hpc_assets.atlas.voting import Voter

    model = load(work.model(ATLAS))
    return Voter(model["z"], model["labels"], int(model["neighbours"][0]))
