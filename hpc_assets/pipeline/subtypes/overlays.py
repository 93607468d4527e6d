"""Small pictures of slides and their calls, made from the lake alone."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hpc_assets.lake.files import digest
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.images.tiles import SLIDE_TILING
from hpc_assets.pipeline.inputs.intake import SLIDES
from hpc_assets.pipeline.subtypes.tables import (
    SUBTYPE_CALLS,
    SUBTYPE_CLASSES,
    SUBTYPE_SLIDES,
    SUBTYPE_TILES,
)
from hpc_assets.progress import progress
from hpc_assets.subtypes.overlay import Mosaic, View, call_map, uniform_to_mixed
from hpc_assets.subtypes.pictures import as_text

_VERSION = 1
_LONGEST_PX = 512

_PICTURES = Table(
    "subtype_overlay_pictures",
    "One slide's pictures. They are kept apart from its position, which moves with the cohort.",
    (
        c.COHORT,
        c.SLIDE_ID,
        Column("x", "INTEGER", "The pictures' left edge in level-0 pixels."),
        Column("y", "INTEGER", "Their top edge."),
        Column("downsample", "DOUBLE", "Level-0 pixels in one of theirs."),
        c.MPP,
        Column("tissue_jpeg", "VARCHAR", "The stored tiles in their places, in base64."),
        Column(
            "class_png",
            "VARCHAR",
            "In base64. A grey level is the `position` of the class with the highest mean "
            "probability in the tiles over that pixel, or 0 where there is no tile.",
        ),
        Column("confidence_png", "VARCHAR", "That probability times 255, likewise."),
    ),
    key=("cohort", "slide_id"),
)
SUBTYPE_OVERLAYS = Table(
    "subtype_overlays",
    "Pictures of some slides of each cohort, at even ranks of entropy.",
    (*_PICTURES.columns, Column("position", "INTEGER", "From 0, the most uniform.")),
    key=("cohort", "position"),
)


@Step(
    group="subtypes",
    writes=(SUBTYPE_OVERLAYS,),
    reads=(SUBTYPE_CLASSES, SUBTYPE_CALLS, SUBTYPE_SLIDES, SUBTYPE_TILES, SLIDES, SLIDE_TILING),
    settings=("subtyping.overlays",),
    version=_VERSION,
)
def subtype_overlays(work: Work) -> None:
    """Slides from uniform to mixed, with colour for class and opacity for confidence."""
    shards, parts = tile_shards(work), []
    for slides in called_slides(work.read).partition_by("cohort"):
        chosen = uniform_to_mixed(slides, work.study.subtyping.overlays).to_dicts()
        for slide in progress(chosen, len(chosen), "Drawing slides"):
            labels = {name: slide[name] for name in _PICTURES.key}
            shard = shards[slide["cohort"], slide["slide_id"]]
            content = (work.lake.shard_key(shard), slide["pack"], slide["tissue_pack"])
            draw = partial(slide_pictures, work.lake.root, slide, shard, _LONGEST_PX)
            file = work.lake.shard(_PICTURES, digest(_VERSION, content), labels, draw)
            parts.append(read_files([file]).with_columns(position=slide["position"]))
    work.write_parts(SUBTYPE_OVERLAYS, parts)


def tile_shards(work: Work) -> dict[tuple[str, str], Path]:
    """The files of `subtype_tiles` by cohort and slide, for a step without partitions."""
    return {
        (cohort, slide_id): work.lake.root / file
        for cohort, stored in zip(work.study.cohorts, work.inputs[SUBTYPE_TILES], strict=True)
        for slide_id, file in stored.files.items()
    }


def called_slides(read: Callable[[Table], pl.DataFrame]) -> pl.DataFrame:
    """`subtype_calls` with each slide's `mpp` and `pack`, and its HPC tiles' `tissue_pack`."""
    key = ["cohort", "slide_id"]
    tiled = read(SLIDE_TILING).filter(status="done").select(*key, tissue_pack="pack")
    return (
        read(SUBTYPE_CALLS)
        .join(read(SUBTYPE_SLIDES).select(*key, "pack"), key)
        .join(read(SLIDES).select(*key, "mpp"), key)
        .join(tiled, key, how="left")
    )


def slide_pictures(
    root: Path, slide: Mapping[str, Any], shard: Path, longest_px: int
) -> pl.DataFrame:
    """For a row of `called_slides`. The HPC tiles add the tissue outside the tumour."""
    packs = [Pack(root, key) for key in (slide["tissue_pack"], slide["pack"]) if key]
    indexes = [pack.index().select("x", "y", "size", "offset", "length") for pack in packs]
    view = View.around(pl.concat(indexes), longest_px)
    tissue = Mosaic(view)
    for pack, index in zip(packs, indexes, strict=True):
        tiles = zip(view.boxes(index), index["offset", "length"].rows(), strict=True)
        for box, span in progress(tiles, index.height, f"Tiles of {slide['slide_id']}"):
            tissue.lay(box, partial(pack.read, *span))
    calls = call_map(view, read_files([shard], "x", "y", "size", "probabilities"))
    pictures = {
        "tissue_jpeg": as_text(tissue.pixels, ".jpg"),
        "class_png": as_text(calls.positions, ".png"),
        "confidence_png": as_text(np.round(255 * calls.confidence).astype(np.uint8), ".png"),
    }
    place = {"x": view.left, "y": view.top, "downsample": view.downsample, "mpp": slide["mpp"]}
    return pl.DataFrame([place | pictures])
