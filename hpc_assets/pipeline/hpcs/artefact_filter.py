"""The artefact decisions applied to every tile, for each cohort and for the training set."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from safetensors.numpy import load

from hpc_assets.atlas.artefacts import ArtefactSpace
from hpc_assets.errors import Problem
from hpc_assets.lake.files import digest
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.artefact_reviews import CLUSTER
from hpc_assets.pipeline.hpcs.artefacts import ARTEFACT_CLUSTERS, ARTEFACTS, tile_scores
from hpc_assets.pipeline.hpcs.searching import searched_shards
from hpc_assets.pipeline.hpcs.tile_sample import voter_of
from hpc_assets.pipeline.images.embeddings import EMBEDDINGS, TRAINING_EMBEDDINGS, read_vectors
from hpc_assets.pipeline.images.tiles import SLIDE_TILING, TRAINING_TILING, packs_by_slide
from hpc_assets.pipeline.sharding import Frames, rows_of_unchanged

_VERSION = 1
FILTER = (ARTEFACT_CLUSTERS, ARTEFACTS)

TILE_ARTEFACTS = Table(
    "tile_artefacts",
    "Every tile's cluster in the artefact pass. Empty when the pass is off.",
    (
        c.COHORT,
        c.SLIDE_ID,
        c.TILE_ID,
        CLUSTER,
        Column("is_artefact", "BOOLEAN", "The cluster is dropped, so the tile has no HPC."),
    ),
    key=("cohort", "slide_id", "tile_id"),
)
SLIDE_ARTEFACTS = Table(
    "slide_artefacts",
    "How many of each slide's tiles are artefacts.",
    (c.COHORT, c.SLIDE_ID, c.N_TILES, Column("n_artefacts", "BIGINT", "Those dropped.")),
    key=("cohort", "slide_id"),
)
TRAINING_TILE_ARTEFACTS = TILE_ARTEFACTS.again(
    "training_tile_artefacts", "The pinned tiles' clusters in the artefact pass."
)


@Step(
    group="apply",
    writes=(TILE_ARTEFACTS, SLIDE_ARTEFACTS),
    reads=(EMBEDDINGS, SLIDE_TILING, *FILTER),
    partitioned_by=("cohort",),
    checks={"slides_are_mostly_clean": "No slide loses over half of its tiles as artefacts."},
    version=_VERSION,
)
def tile_artefacts(work: Work) -> None:
    """Whether each tile is an artefact, by the vote of its K nearest tiles in the artefact pass."""
    flags = flag_slides(work, work.shards(EMBEDDINGS), work.read(SLIDE_TILING))
    known = rows_of_unchanged(work, SLIDE_ARTEFACTS, flags)
    counts = known.rows()
    for slide_id in flags.keys() - set(known["slide_id"]):
        found = read_files([flags[slide_id]], pl.len(), pl.sum("is_artefact"))
        counts.append((work.cohort, slide_id, *found.row(0)))
    for _, slide_id, tiles, dropped in sorted(counts):
        if dropped > tiles / 2:
            message = (
                f"{dropped:,} of {tiles:,} tiles are artefacts. Check the scan's focus and ink."
            )
            work.report("slides_are_mostly_clean", Problem(slide_id, message))
    work.write_shards(TILE_ARTEFACTS, flags)
    work.write(SLIDE_ARTEFACTS, SLIDE_ARTEFACTS.from_rows(counts))


@Step(
    group="fit",
    writes=(TRAINING_TILE_ARTEFACTS,),
    reads=(TRAINING_EMBEDDINGS, TRAINING_TILING, *FILTER),
    version=_VERSION,
)
def training_tile_artefacts(work: Work) -> None:
    """Whether each pinned tile is an artefact."""
    flags = flag_slides(work, work.shards(TRAINING_EMBEDDINGS), work.read(TRAINING_TILING))
    work.write_shards(TRAINING_TILE_ARTEFACTS, flags)


def flag_slides(work: Work, embeddings: dict[str, Path], tiling: pl.DataFrame) -> dict[str, Path]:
    if not work.only(ARTEFACT_CLUSTERS).rows:
        return {}
    dropped = work.read(ARTEFACTS).filter("is_dropped")["cluster"].to_list()
    recipe = digest(_VERSION, work.only(ARTEFACT_CLUSTERS).key, dropped)
    packs, model = packs_by_slide(work, tiling), str(work.only(ARTEFACT_CLUSTERS).model)
    return searched_shards(
        work,
        "Filtering slides",
        (TILE_ARTEFACTS,),
        {slide: digest(recipe, work.lake.shard_key(shard)) for slide, shard in embeddings.items()},
        lambda slide_id: (embeddings[slide_id], packs[slide_id]),
        partial(_load_filter, work.lake.root / model, dropped),
        int(work.read(ARTEFACT_CLUSTERS)["n_tiles"].sum()),
    )[TILE_ARTEFACTS]


def _load_filter(
    model: Path, dropped: list[int], device: str | None
) -> Callable[[tuple[Path, Pack]], Frames]:
    arrays = load(model.read_bytes())
    space, voter = ArtefactSpace(*arrays["space"].tolist()), voter_of(arrays, device)

    def flag(slide: tuple[Path, Pack]) -> Frames:
        embeddings, pack = slide
        ids, z = read_vectors(embeddings)
        cluster = voter(space(z, tile_scores(pack, ids)))[0][:, 0]
        flags = ids.to_frame().with_columns(cluster=cluster, is_artefact=np.isin(cluster, dropped))
        return {TILE_ARTEFACTS: flags}

    return flag
