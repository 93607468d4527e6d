"""Example tiles of each reported HPC, in each cohort."""

from collections.abc import Iterator

import polars as pl

from hpc_assets.atlas.gallery import pick_tiles
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.lake.store import read_files
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.atlas import TILE_HPCS
from hpc_assets.pipeline.images.tiles import SLIDE_TILING
from hpc_assets.pipeline.inputs.intake import SLIDES
from hpc_assets.pipeline.models.cox import CHOSEN_RESOLUTION, chosen_resolution
from hpc_assets.pipeline.unchanged import slides_for_gallery, unchanged_rows
from hpc_assets.progress import progress

HPC_GALLERY = Table(
    "hpc_gallery",
    "Random tiles of each HPC. No patient gives a second before all who have any gave one.",
    (
        c.COHORT,
        *c.FINAL_HPC,
        Column("position", "INTEGER", "Place in the gallery, from 0."),
        c.PATIENT_ID,
        c.SLIDE_ID,
        c.TILE_ID,
        c.PACK,
    ),
    key=("cohort", "fold", "resolution", "hpc", "position"),
)


@Step(
    group="hpcs",
    writes=(HPC_GALLERY,),
    reads=(TILE_HPCS, SLIDES, SLIDE_TILING, CHOSEN_RESOLUTION),
    partitioned_by=("cohort",),
    only_fold="all",
    settings=("maps.gallery_tiles", "seed"),
)
def hpc_gallery(work: Work) -> None:
    """Tiles of each HPC, from different patients."""
    study = work.study
    patients = _patients(work) if study.cohorts[work.cohort].slides else iter(())
    work.write_parts(
        HPC_GALLERY, [pick_tiles(patients, "hpc", study.maps.gallery_tiles, study.seed)]
    )


def _patients(work: Work) -> Iterator[pl.DataFrame]:
    shards, resolution = work.shards(TILE_HPCS), chosen_resolution(work)
    earlier = unchanged_rows(work, hpc_gallery.version, HPC_GALLERY, TILE_HPCS, CHOSEN_RESOLUTION)
    patients = (
        slides_for_gallery(work.read(SLIDES), *earlier)
        .select("slide_id", "patient_id")
        .join(work.read(SLIDE_TILING).select("slide_id", "pack"), on="slide_id")
        .filter(pl.col("slide_id").is_in(list(shards)))
        .partition_by("patient_id")
    )
    for slides in progress(patients, len(patients), "Drawing patients' tiles"):
        files = [shards[slide_id] for slide_id in slides["slide_id"]]
        tiles = read_files(files, "resolution", "slide_id", "tile_id", "hpc")
        yield tiles.filter(resolution=resolution).join(slides, on="slide_id")
