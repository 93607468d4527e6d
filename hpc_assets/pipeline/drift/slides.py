"""Each slide and each batch against the training slides."""

import polars as pl

from hpc_assets.drift.batches import FEWEST_PATIENTS, batch_shifts, is_shifted
from hpc_assets.drift.departures import MEASURES
from hpc_assets.drift.reference import Reference, z_limit
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline.drift import tables as t
from hpc_assets.pipeline.drift.batches import SLIDE_BATCHES
from hpc_assets.pipeline.drift.profiles import comparisons, profile_slides
from hpc_assets.pipeline.drift.reference import DRIFT_REFERENCE, read_reference
from hpc_assets.pipeline.drift.tiles import DRIFT_TILES, PLACING, VERSION, place_slides
from hpc_assets.pipeline.drift.warnings import CHECKS, warn_of_newest
from hpc_assets.pipeline.hpcs.artefact_filter import TILE_ARTEFACTS
from hpc_assets.pipeline.hpcs.clustering_id import clustering_id
from hpc_assets.pipeline.images.embeddings import EMBEDDINGS
from hpc_assets.pipeline.images.tiles import SLIDE_TILING
from hpc_assets.pipeline.inputs.intake import SLIDES
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET


@Step(
    group="apply",
    writes=(t.SLIDE_DRIFT, t.PATIENT_DRIFT, t.BATCH_DRIFT, t.DRIFT_PROFILES, DRIFT_TILES),
    reads=(
        *(SLIDES, SLIDE_TILING, SLIDE_BATCHES, EMBEDDINGS, TILE_ARTEFACTS),
        *(DRIFT_REFERENCE, *PLACING),
    ),
    partitioned_by=("cohort",),
    only_fold="all",
    settings=("drift.slide_level", "drift.batch_level"),
    checks=CHECKS,
    version=VERSION,
)
def slide_drift(work: Work) -> None:
    """Slides and batches unlike the training slides: stain, distance, vote share, composition."""
    tiling, reference = work.read(SLIDE_TILING), read_reference(work)
    shards = place_slides(work, tiling, work.shards(EMBEDDINGS), work.shards(TILE_ARTEFACTS))
    profiles = profile_slides(work, shards if reference.sizes else {}, reference)
    trained_on = work.read(TRAINING_SET)["sha256"].implode()
    slides = (
        work.read(SLIDE_BATCHES)
        .join(work.read(SLIDES), on=["cohort", "slide_id"])
        .join(profiles, on=["cohort", "slide_id"], how="left")
        .with_columns(is_training=pl.col("sha256").is_in(trained_on), drift=_drift(work))
        .with_columns(
            pl.col("n_compared").fill_null(0),
            is_unusual=pl.when(bool(reference.sizes)).then(pl.col("drift").is_not_null()),
        )
        .sort("slide_id")
    )
    batches = _test_batches(work, slides, reference)
    work.facts["clustering"] = clustering_id(work)
    warn_of_newest(work, slides, batches)
    work.write(t.SLIDE_DRIFT, slides.select(t.SLIDE_DRIFT.schema.names()))
    work.write(t.PATIENT_DRIFT, _by_patient(slides, batches))
    work.write(t.BATCH_DRIFT, batches)
    work.write(t.DRIFT_PROFILES, profiles)
    work.write_shards(DRIFT_TILES, shards)


def _drift(work: Work) -> pl.Expr:
    limit = z_limit(work.study.drift.slide_level)
    tests = {name: pl.col(f"{name}_z") > limit for name in MEASURES}
    tests[t.NO_CLEAN_TILES] = pl.col("n_compared") == 0
    causes = [pl.when(tests[name]).then(pl.lit(name)) for name in sorted(tests)]
    return pl.concat_str(causes, separator=", ", ignore_nulls=True).replace("", None)


def _by_patient(slides: pl.DataFrame, batches: pl.DataFrame) -> pl.DataFrame:
    def listed(names: pl.Expr) -> pl.Expr:
        return names.drop_nulls().unique().sort().str.join(", ").replace("", None)

    shifts = batches.filter("is_shifted").select("batch", "measure", is_training=False)
    return (
        slides.join(shifts, on=["batch", "is_training"], how="left")
        .group_by("patient_id")
        .agg(
            pl.col("is_unusual").any(ignore_nulls=False),
            drift=listed(pl.col("drift").str.split(", ").explode()),
            batch_shift=listed(pl.col("measure")),
        )
    )


def _test_batches(work: Work, slides: pl.DataFrame, reference: Reference) -> pl.DataFrame:
    unseen, rows = slides.filter(~pl.col("is_training"), pl.col("n_compared") > 0), []
    for batch in unseen.partition_by("batch"):
        patients = batch["patient_id"].to_list()
        if len(set(patients)) < FEWEST_PATIENTS:
            continue
        for name, shift in batch_shifts(comparisons(batch), patients, reference).items():
            tested = (work.cohort, batch["batch"][0], name, len(patients), len(set(patients)))
            rows.append((*tested, *shift, is_shifted(shift, work.study.drift.batch_level)))
    return t.BATCH_DRIFT.from_rows(rows)
