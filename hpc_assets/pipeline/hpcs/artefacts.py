"""Over-clustering the pinned tiles, and deciding which clusters are artefacts."""

from dataclasses import astuple, replace

import numpy as np
import polars as pl
from safetensors.numpy import save

from hpc_assets.atlas.artefacts import FAULTS, ArtefactSpace, score_clusters
from hpc_assets.atlas.gallery import pick_tiles
from hpc_assets.errors import Problem, StudyError
from hpc_assets.lake.files import digest
from hpc_assets.lake.packs import Pack
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.artefact_reviews import (
    ARTEFACT_REVIEWS,
    CLUSTER,
    CLUSTERING,
    IS_DROPPED,
    REVIEWER,
    reviews_of,
)
from hpc_assets.pipeline.hpcs.searching import find_clusters
from hpc_assets.pipeline.hpcs.tile_sample import (
    FEWEST_NEIGHBOURS,
    neighbours_in,
    sample_tiles,
    voter_arrays,
)
from hpc_assets.pipeline.images.embeddings import TRAINING_EMBEDDINGS
from hpc_assets.pipeline.images.tiles import TRAINING_TILING, packs_by_slide
from hpc_assets.pipeline.inputs.folds import FOLDS
from hpc_assets.pipeline.inputs.pins import REFIT
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET
from hpc_assets.slides.quality import ink_score

_SAMPLED = replace(c.N_TILES, description="Sampled tiles in the cluster.")
_TILE = (c.PATIENT_ID, c.SLIDE_ID, c.TILE_ID, c.PACK)
_TRACE_OF_PEN = 0.02

ARTEFACT_CLUSTERS = Table(
    "artefact_clusters",
    "The over-clustering in which artefacts are sought.",
    (CLUSTERING, CLUSTER, _SAMPLED),
    key=("cluster",),
)
ARTEFACT_SAMPLE = Table(
    "artefact_sample",
    "Its tiles, with their scores.",
    (
        CLUSTER,
        *_TILE,
        *(Column(name, "FLOAT", "As in `tiles`, but tinted glass is not pen.") for name in FAULTS),
        Column("softness", "FLOAT", "Blur, rescaled so that the median tile has 0."),
    ),
    key=("slide_id", "tile_id"),
)
ARTEFACTS = Table(
    "artefacts",
    "The decision on each cluster of the artefact pass, and who made it.",
    (
        CLUSTERING,
        CLUSTER,
        _SAMPLED,
        *(Column(name, "FLOAT", f"Their median {name} score.") for name in FAULTS),
        Column("faulty_share", "DOUBLE", "Share of them that are blurred, inked or bare."),
        Column("fault", "VARCHAR", "`blur`, `pen` or `background`, if half are faulty.", True),
        IS_DROPPED,
        Column("decided_by", "VARCHAR", "`automatic` or `person`."),
        REVIEWER,
    ),
    key=("cluster",),
)
ARTEFACT_GALLERY = Table(
    "artefact_gallery",
    "Random tiles of each of those clusters, from different patients as far as possible.",
    (CLUSTER, Column("position", "INTEGER", "Place in the gallery, from 0."), *_TILE),
    key=("cluster", "position"),
)


@Step(
    group="fit",
    writes=(ARTEFACT_CLUSTERS, ARTEFACT_SAMPLE),
    models=(ARTEFACT_CLUSTERS,),
    reads=(TRAINING_EMBEDDINGS, TRAINING_TILING, TRAINING_SET, FOLDS),
    settings=(
        "artefacts.enabled",
        "artefacts.resolution",
        "atlas.tiles",
        "atlas.neighbours",
        "atlas.iterations",
        "atlas.leiden",
        "seed",
    ),
    checks={"artefacts_were_sought": "Fold 0 has enough tiles to cluster."},
)
def artefact_clusters(work: Work) -> None:
    """Many small Leiden clusters of fold 0's training tiles, by z, blur and pen."""
    study = work.study
    work.write_parts(ARTEFACT_CLUSTERS, [])
    work.write_parts(ARTEFACT_SAMPLE, [])
    if not study.artefacts.enabled or study.rests_on_features:
        return
    tiles, z = sample_tiles(work.at(fold="0"), flags={})
    if len(z) <= FEWEST_NEIGHBOURS:
        message = f"Its training patients have {len(z)} tiles, so none is dropped. Add patients."
        work.report("artefacts_were_sought", Problem("fold 0", message))
        return
    tiles = _with_scores(work, tiles)
    space, neighbours = (
        ArtefactSpace.of(z, tiles),
        neighbours_in(len(z), work.study.atlas.neighbours),
    )
    points = space(z, tiles)
    _, labels = find_clusters(work, points, neighbours, [study.artefacts.resolution])
    tiles = tiles.with_columns(cluster=labels[:, 0], softness=space.softness())
    # The letter keeps a spreadsheet from taking the name for a number.
    name = "c" + digest(tiles["pack", "tile_id", "cluster"].rows())[:11]
    sizes = tiles.group_by("cluster").agg(n_tiles=pl.len(), clustering=pl.lit(name))
    arrays = voter_arrays(points, labels, neighbours)
    work.write(ARTEFACT_CLUSTERS, sizes, save(arrays | {"space": np.array(astuple(space))}))
    work.write(ARTEFACT_SAMPLE, tiles)


@Step(
    group="fit",
    writes=(ARTEFACTS, ARTEFACT_GALLERY),
    models=(ARTEFACTS,),
    reads=(ARTEFACT_CLUSTERS, ARTEFACT_SAMPLE, ARTEFACT_REVIEWS),
    settings=(
        "artefacts.blur",
        "artefacts.pen",
        "artefacts.background",
        "tiling.max_background",
        "maps.gallery_tiles",
        "seed",
    ),
    checks={
        "artefacts_are_a_minority": "The scores call under half of the tiles artefacts.",
        "reviews_are_applied": "Every decision names a cluster of this clustering.",
    },
)
def artefacts(work: Work) -> None:
    """Drops each cluster that is mostly blurred, inked or bare, unless a person says otherwise."""
    study, sample = work.study, work.read(ARTEFACT_SAMPLE)
    if sample.is_empty():
        work.write_parts(ARTEFACTS, [])
        work.write_parts(ARTEFACT_GALLERY, [])
        return
    limits = study.artefacts
    bare = limits.background * study.tiling.max_background
    clusters = score_clusters(sample, limits.blur, limits.pen, bare).join(
        work.read(ARTEFACT_CLUSTERS).drop("n_tiles"), on="cluster"
    )
    reviewed = clusters.join(reviews_of(work, clusters), on=["clustering", "cluster"], how="left")
    decided = reviewed.with_columns(
        is_dropped=pl.coalesce("is_dropped", _automatic(work, clusters)),
        decided_by=pl.when(pl.col("is_dropped").is_null())
        .then(pl.lit("automatic"))
        .otherwise(pl.lit("person")),
    )
    if decided["is_dropped"].all():
        raise StudyError(
            f"Every artefact cluster is dropped, so no tile is left. Keep some in the table "
            f"named by artefact_reviews. {REFIT}."
        )
    work.facts |= {"clusters": decided.height, "dropped": int(decided["is_dropped"].sum())}
    work.write(ARTEFACTS, decided)
    patients = sample.select("cluster", *(each.name for each in _TILE)).partition_by("patient_id")
    work.write(
        ARTEFACT_GALLERY, pick_tiles(patients, "cluster", study.maps.gallery_tiles, study.seed)
    )


def tile_scores(pack: Pack, tile_ids: pl.Series) -> pl.DataFrame:
    """Blur, pen and background. The few tiles that may be inked get a closer look."""
    tiles = pack.index().filter(pl.col("tile_id").is_in(tile_ids.to_list()))
    if tiles["pen"].has_nulls():
        # Imported features have no pixels to find fault with.
        return tiles.select(pl.col(FAULTS).fill_null(0).cast(pl.Float32))
    ink = [
        ink_score(pack.read(offset, length)) if pen > _TRACE_OF_PEN else pen
        for pen, offset, length in tiles["pen", "offset", "length"].rows()
    ]
    return tiles.with_columns(pen=pl.Series(ink)).select(pl.col(FAULTS).cast(pl.Float32))


def _with_scores(work: Work, tiles: pl.DataFrame) -> pl.DataFrame:
    packs = packs_by_slide(work, work.read(TRAINING_TILING))
    return pl.concat(
        part.hstack(tile_scores(packs[slide_id], part["tile_id"])).with_columns(
            pack=pl.lit(packs[slide_id].key)
        )
        for (slide_id,), part in tiles.partition_by("slide_id", as_dict=True).items()
    )


def _automatic(work: Work, clusters: pl.DataFrame) -> pl.Expr:
    faulty = sum(clusters.drop_nulls("fault")["n_tiles"]) / sum(clusters["n_tiles"])
    if faulty <= 0.5:
        return pl.col("fault").is_not_null()
    message = (
        f"The scores call {faulty:.0%} of the tiles artefacts, so they do not suit this stain, and "
        "no cluster is dropped by them. Check that it is H&E, or decide in artefact_reviews."
    )
    work.report("artefacts_are_a_minority", Problem(work.cohort, message))
    return pl.lit(False)
