"""The encoder applied to each slide's tiles, for every cohort and for the training set."""

from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.errors import StudyError
from hpc_assets.lake.files import digest
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work, settings_of
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.images.encoder import ENCODER
from hpc_assets.pipeline.images.pixels import STAIN_SETTINGS, TileReader
from hpc_assets.pipeline.images.tiles import SLIDE_TILING, TRAINING_TILING, packs_by_slide
from hpc_assets.progress import progress

if TYPE_CHECKING:
    from hpc_assets.encoder.embedding import Embedder

_VERSION = 1

EMBEDDINGS = Table(
    "embeddings",
    "The encoder's vector for every tile.",
    (c.COHORT, c.SLIDE_ID, c.TILE_ID, Column("embedding", "FLOAT[]", "z, the encoder's output.")),
    key=("cohort", "slide_id", "tile_id"),
)
TRAINING_EMBEDDINGS = EMBEDDINGS.again("training_embeddings", "The pinned tiles' vectors.")


@Step(
    group="apply",
    writes=(EMBEDDINGS,),
    reads=(SLIDE_TILING, ENCODER),
    partitioned_by=("cohort",),
    settings=STAIN_SETTINGS,
    version=_VERSION,
    lock="device",
)
def embeddings(work: Work) -> None:
    """The encoder's vector for each stain-normalised tile. Only new slides are computed."""
    work.write_shards(EMBEDDINGS, embed_slides(work, work.read(SLIDE_TILING)))


@Step(
    group="fit",
    writes=(TRAINING_EMBEDDINGS,),
    reads=(TRAINING_TILING, ENCODER),
    settings=STAIN_SETTINGS,
    version=_VERSION,
    lock="device",
)
def training_embeddings(work: Work) -> None:
    """The encoder's vector for each pinned tile."""
    work.write_shards(TRAINING_EMBEDDINGS, embed_slides(work, work.read(TRAINING_TILING)))


def read_vectors(shard: Path) -> tuple[pl.Series, NDArray[np.float32]]:
    frame = read_files([shard], "tile_id", "embedding")
    return frame["tile_id"], frame["embedding"].explode().to_numpy().reshape(frame.height, -1)


def embed_slides(work: Work, tiling: pl.DataFrame) -> dict[str, Path]:
    recipe = digest(_VERSION, work.only(ENCODER).key, settings_of(work.study, STAIN_SETTINGS))
    load = cache(partial(_load_embedder, work))

    def embed(slide_id: str, pack: Pack) -> pl.DataFrame:
        embedder, ids = load(), pack.index()["tile_id"]
        tiles = TileReader([(pack, np.arange(len(ids)))], work.study.tiling, is_reread=False)
        size = embedder.batch_size(work.study.tiling.tile_px)
        pixels = tiles.in_order(size, f"Batches of {slide_id}")
        z = np.concatenate([embedder(batch) for batch in pixels])
        if not np.isfinite(z).all():
            raise StudyError(
                f"The encoder overflowed on slide {slide_id}. Set compute.device to cpu, or "
                "lower encoder.learning_rate in study.yaml."
            )
        return pl.DataFrame({"tile_id": ids, "embedding": z})

    packs = packs_by_slide(work, tiling)
    return {
        slide_id: work.lake.shard(
            EMBEDDINGS,
            digest(recipe, pack.key),
            {"cohort": work.cohort, "slide_id": slide_id},
            partial(embed, slide_id, pack),
        )
        for slide_id, pack in progress(packs.items(), len(packs), "Embedding slides")
    }


def _load_embedder(work: Work) -> "Embedder":
    from safetensors.torch import load

    from hpc_assets.encoder.device import choose_device
    from hpc_assets.encoder.embedding import Embedder
    from hpc_assets.encoder.networks import build_network

    study = work.study
    network = build_network(study.encoder.network, study.tiling.tile_px, study.encoder.dimensions)
    return Embedder(network, load(work.model(ENCODER)), choose_device(study.compute.device))
