"""Leiden clusters of sampled training tiles, and every tile's HPC by their vote."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray
from safetensors.numpy import load, save

from hpc_assets.errors import Problem
from hpc_assets.lake.commit import Stored
from hpc_assets.lake.files import digest
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.artefact_filter import TILE_ARTEFACTS, TRAINING_TILE_ARTEFACTS
from hpc_assets.pipeline.hpcs.searching import find_clusters, searched_shards
from hpc_assets.pipeline.hpcs.tile_sample import (
    FEWEST_NEIGHBOURS,
    clean_vectors,
    neighbours_in,
    sample_tiles,
    voter_arrays,
    voter_of,
)
from hpc_assets.pipeline.images.embeddings import EMBEDDINGS, TRAINING_EMBEDDINGS
from hpc_assets.pipeline.inputs.folds import FOLDS
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET

Labels = NDArray[np.int32]

VOTE_VERSION = 1

ATLAS = Table(
    "atlas",
    "The HPCs of each fold and resolution.",
    (c.FOLD, c.RESOLUTION, c.HPC, Column("n_tiles", "BIGINT", "Sampled tiles in the HPC.")),
    key=("fold", "resolution", "hpc"),
)
ATLAS_TILES = Table(
    "atlas_tiles",
    "The tiles sampled for each atlas.",
    (
        c.FOLD,
        Column("position", "INTEGER", "The tile's place in the sample, from 0."),
        c.PATIENT_ID,
        c.SLIDE_ID,
        c.TILE_ID,
    ),
    key=("fold", "position"),
)
ATLAS_EDGES = Table(
    "atlas_edges",
    "Edges of the neighbour graph between two HPCs, or within one.",
    (
        c.FOLD,
        c.RESOLUTION,
        c.HPC,
        Column("other_hpc", "INTEGER", "The same HPC, or a higher one."),
        Column("n_edges", "BIGINT", "Number of edges."),
    ),
    key=("fold", "resolution", "hpc", "other_hpc"),
)
TILE_HPCS = Table(
    "tile_hpcs",
    "Every tile's HPC, in each fold and at each resolution. An artefact tile has no row.",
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
    writes=(ATLAS, ATLAS_TILES, ATLAS_EDGES),
    models=(ATLAS,),
    reads=(TRAINING_EMBEDDINGS, TRAINING_TILE_ARTEFACTS, TRAINING_SET, FOLDS),
    partitioned_by=("fold",),
    settings=(
        "atlas.tiles",
        "atlas.neighbours",
        "atlas.resolutions",
        "atlas.iterations",
        "atlas.leiden",
        "seed",
    ),
    checks={"sample_is_large_enough": "The sample has at least ten times K tiles."},
    version=2,
)
def atlas(work: Work) -> None:
    """HPCs: Leiden clusters of a neighbour graph of clean tiles, without the fold's patients."""
    from hpc_assets.atlas.paga import edge_counts

    settings, flags = work.study.atlas, work.shards(TRAINING_TILE_ARTEFACTS)
    tiles, z = sample_tiles(work, flags)
    work.write(ATLAS_TILES, tiles.with_row_index("position"))
    if len(z) <= FEWEST_NEIGHBOURS:
        message = f"The other folds have {len(z)} tiles, so this one has no HPCs. Add patients."
        work.report("sample_is_large_enough", Problem(f"fold {work.fold}", message))
        work.write_parts(ATLAS, [])
        work.write_parts(ATLAS_EDGES, [])
        return
    if (neighbours := neighbours_in(work, len(z))) < settings.neighbours:
        message = (
            f"The sample has {len(z):,} tiles, so K is {neighbours}, not {settings.neighbours}. "
            "Add slides, or lower atlas.neighbours."
        )
        work.report("sample_is_large_enough", Problem(f"fold {work.fold}", message))
    graph, labels = find_clusters(work, z, neighbours, settings.resolutions)
    by_resolution = list(zip(settings.resolutions, labels.T, strict=True))
    sizes = [
        (resolution, hpc, size)
        for resolution, column in by_resolution
        for hpc, size in enumerate(np.bincount(column).tolist())
    ]
    work.facts |= {"sampled_tiles": len(z), "neighbours": neighbours}
    model = save(voter_arrays(z, labels, neighbours))
    work.write(ATLAS, pl.DataFrame(sizes, ["resolution", "hpc", "n_tiles"], orient="row"), model)
    edges = (edge_counts(graph, each).with_columns(resolution=r) for r, each in by_resolution)
    work.write_parts(ATLAS_EDGES, edges)


@Step(
    group="apply",
    writes=(TILE_HPCS,),
    reads=(EMBEDDINGS, TILE_ARTEFACTS, ATLAS),
    partitioned_by=("cohort", "fold"),
    version=VOTE_VERSION,
)
def tile_hpcs(work: Work) -> None:
    """Each clean tile's HPC: the majority of its K nearest tiles in the atlas."""
    labels = label_slides(work, work.shards(EMBEDDINGS), work.shards(TILE_ARTEFACTS))
    work.write_shards(TILE_HPCS, labels)


def label_slides(
    work: Work, embeddings: dict[str, Path], flags: dict[str, Path]
) -> dict[str, Path]:
    resolutions = work.read(ATLAS)["resolution"].unique().sort().to_numpy()
    if not len(resolutions):
        return {}
    atlas = work.only(ATLAS)
    # A slide's flags follow from its embeddings, so their key stands for both.
    keys = {
        slide_id: digest(VOTE_VERSION, atlas.key, work.lake.shard_key(shard))
        for slide_id, shard in (embeddings | flags).items()
    }
    return searched_shards(
        work,
        "Labelling slides",
        TILE_HPCS,
        keys,
        lambda slide_id: (embeddings[slide_id], flags.get(slide_id)),
        partial(_load_voter, work.lake.root / str(atlas.model), resolutions),
        sample_size(work),
    )


def sample_size(work: Work) -> int:
    sizes = work.read(ATLAS).filter(pl.col("resolution") == pl.min("resolution"))["n_tiles"]
    return int(sizes.sum())


def _load_voter(
    model: Path, resolutions: NDArray[np.float64], device: str | None
) -> Callable[[tuple[Path, Path | None]], pl.DataFrame]:
    voter = voter_of(load(model.read_bytes()), device)

    def vote(slide: tuple[Path, Path | None]) -> pl.DataFrame:
        ids, z = clean_vectors(*slide)
        hpc, vote_share = voter(z)
        return pl.DataFrame(
            {
                "resolution": np.tile(resolutions, len(ids)),
                "tile_id": ids.to_numpy().repeat(len(resolutions)),
                "hpc": hpc.ravel(),
                "vote_share": vote_share.ravel(),
            }
        )

    return vote


def read_sample(work: Work, atlas: Stored) -> tuple[NDArray[np.float32], dict[float, Labels]]:
    """The z of one fold's sampled tiles, and their HPCs at each resolution."""
    model = load((work.lake.root / str(atlas.model)).read_bytes())
    resolutions = work.lake.read(ATLAS, [atlas])["resolution"].unique().sort()
    return model["z"], dict(zip(resolutions, model["labels"].T, strict=True))
