"""The encoder applied to each slide's tiles, for every cohort and for the training set."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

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
from hpc_assets.pipeline.sharding import slide_shards
from hpc_assets.study.settings import Encoder, Tiling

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
    study, packs = work.study, packs_by_slide(work, tiling)
    recipe = digest(_VERSION, work.only(ENCODER).key, settings_of(study, STAIN_SETTINGS))
    weights = work.lake.root / str(work.only(ENCODER).model)
    return slide_shards(
        work,
        "Embedding slides",
        EMBEDDINGS,
        {slide_id: digest(recipe, pack.key) for slide_id, pack in packs.items()},
        lambda slide_id: (slide_id, packs[slide_id]),
        partial(_load_encoder, weights, study.encoder, study.tiling, study.compute.device),
        uses_device=True,
    )


def _load_encoder(
    weights: Path, settings: Encoder, tiling: Tiling, device: str
) -> Callable[[tuple[str, Pack]], pl.DataFrame]:
    from safetensors.torch import load

    from hpc_assets.encoder.device import choose_device
    from hpc_assets.encoder.embedding import Embedder
    from hpc_assets.encoder.networks import build_network

    network = build_network(settings.network, tiling.tile_px, settings.dimensions)
    embedder = Embedder(network, load(weights.read_bytes()), choose_device(device))

    def embed(slide: tuple[str, Pack]) -> pl.DataFrame:
        slide_id, pack = slide
        ids = pack.index()["tile_id"]
        tiles = TileReader([(pack, np.arange(len(ids)))], tiling, is_reread=False)
        pixels = tiles.in_order(embedder.batch_size(tiling.tile_px), f"Batches of {slide_id}")
        z = np.concatenate([embedder(batch) for batch in pixels])
        if not np.isfinite(z).all():
            raise StudyError(
                f"The encoder overflowed on slide {slide_id}. Set compute.device to cpu, or "
                "lower encoder.learning_rate in study.yaml."
            )
        return pl.DataFrame({"tile_id": ids, "embedding": z})

    return embed
