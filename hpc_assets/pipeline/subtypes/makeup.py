"""Which HPCs make up each subtype, from the two grids of tiles."""

from functools import partial
from pathlib import Path

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.lake.files import digest
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.atlas import TILE_HPCS
from hpc_assets.pipeline.images.tiles import TILES
from hpc_assets.pipeline.models.cox import CHOSEN_RESOLUTION, chosen_resolution
from hpc_assets.pipeline.subtypes.tables import SUBTYPE_SLIDES, SUBTYPE_TILES
from hpc_assets.progress import progress

_VERSION = 1
_SQUARE = ("x", "y", "size")
_SUBTYPE = Column("subtype", "VARCHAR", "The class of the subtype tiles, not the patient's call.")
_AMOUNT = Column(
    "amount",
    "DOUBLE",
    "The area of the HPC under that class, in HPC tiles. Subtype tiles that overlap share it.",
)
_NO_OVERLAP = (
    "None of its subtype tiles lies on a tile with an HPC, so it adds nothing to the subtypes' "
    "make-up. Check that its region is on tissue, and that `slide_artefacts` leaves it tiles."
)

SUBTYPE_HPCS = Table(
    "subtype_hpcs",
    "Which HPCs lie under each subtype's tiles, over the cohort's slides.",
    (
        c.COHORT,
        c.FINAL_FOLD,
        c.RESOLUTION,
        _SUBTYPE,
        c.HPC,
        _AMOUNT,
        Column("n_slides", "INTEGER", "Slides that add to it."),
        Column("share_of_subtype", "DOUBLE", "Of the subtype's amount over all HPCs."),
        Column("share_of_hpc", "DOUBLE", "Of the HPC's amount over all subtypes."),
        Column(
            "enrichment",
            "DOUBLE",
            "`share_of_subtype` over the HPC's share of all subtypes together; 1 is no preference.",
        ),
    ),
    key=("cohort", "fold", "resolution", "subtype", "hpc"),
)
SLIDE_SUBTYPE_HPCS = Table(
    "slide_subtype_hpcs",
    "Those amounts on each slide, where they are not 0. Slides of `shared` patients have none.",
    (c.COHORT, c.FINAL_FOLD, c.RESOLUTION, c.SLIDE_ID, _SUBTYPE, c.HPC, _AMOUNT),
    key=("cohort", "fold", "resolution", "slide_id", "subtype", "hpc"),
)


@Step(
    group="subtypes",
    writes=(SUBTYPE_HPCS, SLIDE_SUBTYPE_HPCS),
    reads=(SUBTYPE_TILES, SUBTYPE_SLIDES, TILES, TILE_HPCS, CHOSEN_RESOLUTION),
    partitioned_by=("cohort",),
    only_fold="all",
    checks={"subtype_tiles_have_hpcs": "On every slide, the two kinds of tile overlap."},
    version=_VERSION,
)
def subtype_hpcs(work: Work) -> None:
    """The HPCs that make up each subtype, by the area that their tiles have in common."""
    shards = _slide_amounts(work)
    work.write_shards(SLIDE_SUBTYPE_HPCS, shards)
    amounts = work.lake.read(SLIDE_SUBTYPE_HPCS, [work.tables[SLIDE_SUBTYPE_HPCS.name]])
    for slide_id in sorted(set(_slides(work)) - set(amounts["slide_id"])):
        work.report("subtype_tiles_have_hpcs", Problem(slide_id, _NO_OVERLAP))
    if not shards:
        work.write_parts(SUBTYPE_HPCS, [])
        return
    from hpc_assets.subtypes.makeup import makeup

    shares = makeup(amounts.select("subtype", "hpc", "amount"))
    work.write(SUBTYPE_HPCS, shares.with_columns(resolution=chosen_resolution(work)))


def _slides(work: Work) -> pl.Series:
    return work.read(SUBTYPE_SLIDES).filter(pl.col("role") != "shared")["slide_id"]


def _slide_amounts(work: Work) -> dict[str, Path]:
    slides = _slides(work)
    if slides.is_empty():
        return {}
    sources = [work.shards(table) for table in (SUBTYPE_TILES, TILES, TILE_HPCS)]
    resolution, shards = chosen_resolution(work), {}
    for slide_id in progress(slides, len(slides), "Joining subtypes to HPCs"):
        files = [source[slide_id] for source in sources if slide_id in source]
        if len(files) == len(sources):
            shards[slide_id] = work.lake.shard(
                SLIDE_SUBTYPE_HPCS,
                digest(_VERSION, resolution, [work.lake.shard_key(file) for file in files]),
                {"cohort": work.cohort, "fold": work.fold, "slide_id": slide_id},
                partial(_amounts, resolution, *files),
            )
    return shards


def _amounts(resolution: float, subtypes: Path, tiles: Path, hpcs: Path) -> pl.DataFrame:
    from hpc_assets.subtypes.makeup import overlap_amounts

    labels = read_files([hpcs], "resolution", "tile_id", "hpc").filter(resolution=resolution)
    hpc_tiles = read_files([tiles], "tile_id", *_SQUARE).join(labels, on="tile_id")
    amounts = overlap_amounts(read_files([subtypes], "subtype", *_SQUARE), hpc_tiles)
    return amounts.with_columns(resolution=resolution)
