"""The most confident tiles of each class, and the pixels that make them so."""

from collections.abc import Iterator, Mapping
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
from hpc_assets.pipeline.inputs.intake import SLIDES
from hpc_assets.pipeline.subtypes.ensemble import (
    ENSEMBLE_SETTINGS,
    MODELS,
    Ensembles,
)
from hpc_assets.pipeline.subtypes.overlays import tile_shards
from hpc_assets.pipeline.subtypes.pixels import subtype_reader
from hpc_assets.pipeline.subtypes.tables import (
    SUBTYPE,
    SUBTYPE_CALLS,
    SUBTYPE_SLIDES,
    SUBTYPE_TILES,
)
from hpc_assets.pipeline.unchanged import slides_for_gallery, unchanged_rows
from hpc_assets.progress import progress
from hpc_assets.subtypes.pictures import ZERO_LEVEL, as_levels, as_text
from hpc_assets.subtypes.top_tiles import best_of_cohort, best_of_slide

_VERSION = 1
_SLIDE = ["cohort", "slide_id"]

SUBTYPE_GALLERY = Table(
    "subtype_gallery",
    "Each class's most confident tiles. No patient gives a second before all who have any gave "
    "one, and no two overlap.",
    (
        c.COHORT,
        SUBTYPE,
        Column("position", "INTEGER", "Place in the gallery, from 0."),
        c.PATIENT_ID,
        c.SLIDE_ID,
        Column("tile_id", "INTEGER", "The tile, in `subtype_tiles`."),
        Column("confidence", "FLOAT", "The class's probability."),
        Column("side_um", "DOUBLE", "The tile's side in micrometres."),
        c.PACK,
    ),
    key=("cohort", "subtype", "position"),
)
SUBTYPE_ATTRIBUTIONS = Table(
    "subtype_attributions",
    "Integrated gradients for each tile of `subtype_gallery`, through the models that scored it.",
    (
        c.COHORT,
        c.SLIDE_ID,
        Column("tile_id", "INTEGER", "The tile, in `subtype_tiles`."),
        Column("log_odds", "DOUBLE", "Of the tile's class."),
        Column("baseline_log_odds", "DOUBLE", "The same for a flat mid-grey field."),
        Column("attributed", "DOUBLE", "The pixels' sum, which should be near the difference."),
        Column("n_points", "INTEGER", "Points on the path between the two."),
        Column(
            "attribution_png",
            "VARCHAR",
            f"In base64. A pixel adds its grey level less {ZERO_LEVEL}, times `level_log_odds`.",
        ),
        Column("level_log_odds", "DOUBLE", "The value of one grey level."),
    ),
    key=("cohort", "slide_id", "tile_id"),
)


@Step(
    group="subtypes",
    writes=(SUBTYPE_GALLERY, SUBTYPE_ATTRIBUTIONS),
    reads=(SUBTYPE_TILES, SUBTYPE_SLIDES, SUBTYPE_CALLS, SLIDES, *MODELS),
    settings=("subtyping.top_tiles", *ENSEMBLE_SETTINGS),
    version=_VERSION,
    lock="device",
)
def subtype_gallery(work: Work) -> None:
    """Each class's most confident tiles, with pixel-level attribution. Only new ones are done."""
    slides = work.read(SUBTYPE_SLIDES).join(work.read(SLIDES).select(*_SLIDE, "mpp"), _SLIDE)
    earlier = unchanged_rows(work, _VERSION, SUBTYPE_GALLERY, SUBTYPE_TILES)
    slides = slides_for_gallery(slides, *earlier)
    ensembles, shards = Ensembles(work), tile_shards(work)
    galleries, attributions = [], []
    for cohort in slides.partition_by("cohort"):
        count = work.study.subtyping.top_tiles
        candidates = pl.concat(_candidates(cohort, shards, count)).join(cohort, _SLIDE)
        gallery = best_of_cohort(candidates, count).with_columns(
            side_um=pl.col("size") * pl.col("mpp")
        )
        galleries.append(gallery.select(SUBTYPE_GALLERY.schema.names()))
        for tile in progress(gallery.to_dicts(), gallery.height, "Attributing tiles"):
            models = ensembles.key(tile["variant"], tile["held_out_fold"])
            key = digest(_VERSION, models, tile["pack"], tile["tile_id"], tile["subtype"])
            labels = {name: tile[name] for name in _SLIDE}
            compute = partial(_attribute, work, ensembles, tile)
            file = work.lake.shard(SUBTYPE_ATTRIBUTIONS, key, labels, compute)
            attributions.append(read_files([file]))
    work.write_parts(SUBTYPE_GALLERY, galleries)
    work.write_parts(SUBTYPE_ATTRIBUTIONS, attributions)


def _candidates(
    slides: pl.DataFrame, shards: Mapping[tuple[str, str], Path], count: int
) -> Iterator[pl.DataFrame]:
    for slide in progress(slides.select(_SLIDE).rows(), slides.height, "Ranking slides' tiles"):
        yield best_of_slide(read_files([shards[slide]], pl.exclude("probabilities")), count)


def _attribute(work: Work, ensembles: Ensembles, tile: Mapping[str, Any]) -> pl.DataFrame:
    from hpc_assets.subtypes.attribution import attribute

    pack = Pack(work.lake.root, tile["pack"])
    row = np.flatnonzero(pack.index()["tile_id"] == tile["tile_id"])
    ((pixels,),) = subtype_reader(work, [(pack, row)]).batches([[0]])
    members = ensembles.networks(tile["variant"], tile["held_out_fold"])
    found = attribute(members, pixels, ensembles.classes.index(tile["subtype"]), ensembles.device)
    levels, step = as_levels(found.pixels)
    values = {
        "tile_id": tile["tile_id"],
        "log_odds": found.log_odds,
        "baseline_log_odds": found.baseline_log_odds,
        "attributed": float(found.pixels.sum()),
        "n_points": found.n_points,
        "attribution_png": as_text(levels, ".png"),
        "level_log_odds": step,
    }
    return pl.DataFrame([values])
