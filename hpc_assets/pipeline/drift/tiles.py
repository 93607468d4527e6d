"""A sample of each slide's clean tiles, placed in the atlas. Both chains share one cache."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from safetensors.numpy import load

from hpc_assets.drift.sample import SIZES, Sample, draw_rows
from hpc_assets.lake.files import digest
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Work
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.atlas import ATLAS, ATLAS_TILES, corrected, sample_size
from hpc_assets.pipeline.hpcs.clustering_id import clustering_id
from hpc_assets.pipeline.hpcs.searching import searched_shards
from hpc_assets.pipeline.hpcs.tile_sample import clean_vectors
from hpc_assets.pipeline.images.tiles import packs_by_slide
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET
from hpc_assets.pipeline.models.cox import CHOSEN_RESOLUTION, chosen_resolution
from hpc_assets.pipeline.sharding import Frames

VERSION = 1
PLACING = (ATLAS, ATLAS_TILES, CHOSEN_RESOLUTION, TRAINING_SET)

DRIFT_TILES = Table(
    "drift_tiles",
    f"Up to {SIZES[-1]} random clean tiles of each slide, in the reported HPCs. For a training "
    "slide, the atlas is taken without its patient's tiles.",
    (
        c.COHORT,
        c.SLIDE_ID,
        Column("position", "INTEGER", "The order in which the tiles were drawn, from 0."),
        c.TILE_ID,
        c.HPC,
        Column("vote_share", "FLOAT", "Share of the K nearest atlas tiles in that HPC."),
        Column("distance", "FLOAT", "Mean distance of the embedding from theirs."),
        Column("colour", "FLOAT[]", "Means, then SDs, of L, a and b as scanned; 0 without pixels."),
    ),
    key=("cohort", "slide_id", "position"),
)


class _Slide(NamedTuple):
    pack: Pack
    embeddings: Path
    flags: Path | None
    own_rows: list[int]


def place_slides(
    work: Work, tiling: pl.DataFrame, embeddings: Mapping[str, Path], flags: Mapping[str, Path]
) -> dict[str, Path]:
    """For a step of fold `all` that reads `PLACING`."""
    if not work.only(ATLAS).rows:
        return {}
    clustering, packs, own_rows = clustering_id(work), packs_by_slide(work, tiling), _own_rows(work)
    slides = tiling.filter(status="done").select("slide_id", "sha256").rows()
    own = {slide_id: own_rows.get(sha256, []) for slide_id, sha256 in slides}
    # A slide's flags follow from its embeddings, so their key stands for both.
    sources = {**embeddings, **flags}
    keys = {
        slide_id: digest(VERSION, clustering, work.lake.shard_key(sources[slide_id]), rows)
        for slide_id, rows in own.items()
    }
    column = sorted(set(work.read(ATLAS)["resolution"])).index(chosen_resolution(work))
    model = work.lake.root / str(work.only(ATLAS).model)
    return searched_shards(
        work,
        "Placing slides in the atlas",
        (DRIFT_TILES,),
        keys,
        lambda id_: _Slide(packs[id_], embeddings[id_], flags.get(id_), own[id_]),
        partial(_load_placer, model, column, max(map(len, own.values()), default=0)),
        sample_size(work),
    )[DRIFT_TILES]


def read_sample(shard: Path) -> Sample:
    tiles = read_files([shard], *Sample._fields)
    colour: NDArray[np.float32] = tiles["colour"].list.to_array(6).to_numpy()
    hpc, vote_share, distance = (tiles[name].to_numpy() for name in Sample._fields[:3])
    return Sample(hpc, vote_share, distance, colour)


def _own_rows(work: Work) -> dict[str, list[int]]:
    """By a training slide's SHA-256, the rows of the atlas that its patient gave."""
    by_patient = dict(work.read(ATLAS_TILES).group_by("patient_id").agg("position").rows())
    slides = work.read(TRAINING_SET).select("sha256", "patient_id").rows()
    return {sha256: by_patient.get(patient_id, []) for sha256, patient_id in slides}


def _load_placer(
    path: Path, column: int, most_own: int, device: str | None
) -> Callable[[_Slide], Frames]:
    from hpc_assets.drift.placing import Placer

    model = load(path.read_bytes())
    labels, neighbours = model["labels"][:, column], int(model["neighbours"][0])
    placer = Placer(model["z"], labels, neighbours, most_own, device)

    def place(slide: _Slide) -> Frames:
        ids, z = clean_vectors(slide.embeddings, slide.flags)
        rows = draw_rows(len(ids), int(slide.pack.key, 16))
        own = np.array(slide.own_rows, np.int32)
        hpc, vote_share, distance = placer(corrected(model, z[rows]), own)
        placed = {"tile_id": ids[rows], "hpc": hpc, "vote_share": vote_share, "distance": distance}
        index = slide.pack.index()
        colour = pl.concat_list("lab_mean", "lab_sd") if "lab_mean" in index else pl.lit([0.0] * 6)
        colours = index.select("tile_id", colour=colour)
        tiles = pl.DataFrame(placed).with_row_index("position")
        return {DRIFT_TILES: tiles.join(colours, on="tile_id")}

    return place
