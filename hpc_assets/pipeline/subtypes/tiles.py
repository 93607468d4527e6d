"""Every cohort's subtype tiles, and their classes."""

from pathlib import Path

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline.bundle.lacking import unmet_subtyping
from hpc_assets.pipeline.images.packing import VERSION
from hpc_assets.pipeline.images.retries import retried_in
from hpc_assets.pipeline.inputs.intake import SLIDES
from hpc_assets.pipeline.sharding import rows_of_unchanged
from hpc_assets.pipeline.subtypes import tables as t
from hpc_assets.pipeline.subtypes.cutting import CUT_SETTINGS, cut_slides, is_subtyped
from hpc_assets.pipeline.subtypes.ensemble import (
    ENSEMBLE_SETTINGS,
    MODELS,
    PREDICTION_VERSION,
    Ensembles,
    read_probabilities,
)
from hpc_assets.pipeline.subtypes.model import SUBTYPE_MODEL
from hpc_assets.pipeline.subtypes.outlines import OUTLINES
from hpc_assets.pipeline.subtypes.roles import ROLE_CHECK, ROLE_TABLES, slide_roles
from hpc_assets.pipeline.subtypes.training_set import (
    SUBTYPE_VARIANTS,
    trained_variants,
)
from hpc_assets.pipeline.subtypes.tumour_hpcs import TUMOUR_HPCS, hpc_tables
from hpc_assets.subtypes.calls import score_tiles


@Step(
    group="subtypes",
    writes=(t.SUBTYPE_TILING,),
    reads=(SLIDES, OUTLINES, TUMOUR_HPCS, SUBTYPE_VARIANTS),
    also_reads=hpc_tables,
    partitioned_by=("cohort",),
    only_fold="all",
    settings=CUT_SETTINGS,
    checks={"slides_have_subtype_tiles": "Every usable slide with a region gave tiles in it."},
    version=VERSION,
    always_runs_if=lambda study: study.subtype_plans or study.bundle,
    retries=retried_in(t.SUBTYPE_TILING),
    lock="tiling",
)
def subtype_tiling(work: Work) -> None:
    """Overlapping tiles inside each slide's tumour region, at the scales of the cohort's models."""
    work.report("slides_have_subtype_tiles", *unmet_subtyping(work.study, work.cohort))
    scales = [variant.mpp for variant in trained_variants(work)]
    if not (scales and is_subtyped(work)):
        _report_unfitted(work)
        work.write_parts(t.SUBTYPE_TILING, [])
        return
    outlines = work.read(OUTLINES).select("slide_id", "outline", "reason")
    slides = work.read(SLIDES).filter(status="pending").select("slide_id", "sha256", "mpp")
    tiling = cut_slides(work, slides.join(outlines, on="slide_id", how="left"), scales)
    # The check of `outlines` has the others.
    failed = tiling.drop_nulls("reason").join(
        outlines.drop_nulls("reason"), on="slide_id", how="anti"
    )
    for slide_id, scale, reason in failed["slide_id", "tile_mpp", "reason"].rows():
        message = f"Not subtyped at {scale:g} um/px. {reason}"
        work.report("slides_have_subtype_tiles", Problem(slide_id, message))
    work.write(t.SUBTYPE_TILING, tiling)


def _report_unfitted(work: Work) -> None:
    """Without a hold, the fit chain either gives the cohort a model or says why not."""
    plan = work.study.subtype_plans.get(work.cohort)
    if work.lake.held and not work.study.bundle and plan and plan.has_region:
        message = (
            "It is not subtyped, since the release has no model for its scale and region. "
            "`hpc run`, without a `release` in study.yaml, fits one or says why it cannot."
        )
        work.report("slides_have_subtype_tiles", Problem(work.cohort, message))


@Step(
    group="subtypes",
    writes=(t.SUBTYPE_TILES, t.SUBTYPE_SLIDES, t.SUBTYPE_VARIANT_SCORES),
    reads=(t.SUBTYPE_TILING, *MODELS, SUBTYPE_VARIANTS, *ROLE_TABLES),
    partitioned_by=("cohort",),
    settings=(*ENSEMBLE_SETTINGS, "discovery", "subtype_plans"),
    checks=ROLE_CHECK,
    version=PREDICTION_VERSION,
    lock="device",
)
def subtype_tiles(work: Work) -> None:
    """Each tile's class, by the ensemble or, for a training patient, the model without them."""
    ensembles, patients, scores = Ensembles(work), slide_roles(work), []
    done = work.read(t.SUBTYPE_TILING).filter(status="done").join(patients, on="slide_id")
    called, shards, further = [], {}, list[Path]()
    for position, variant in enumerate(trained_variants(work)):
        slides = done.filter(tile_mpp=variant.mpp).with_columns(variant=pl.lit(variant.name))
        found = ensembles.predict(variant.name, slides["slide_id", "pack", "held_out_fold"].rows())
        scores.append(_scores(work, variant.name, ensembles.classes, found))
        if position == 0:
            called, shards = [slides.select(t.SUBTYPE_SLIDES.schema.names())], found
        else:
            further += found.values()
    work.write_shards(t.SUBTYPE_TILES, shards)
    work.write_parts(t.SUBTYPE_SLIDES, called)
    work.write_parts(t.SUBTYPE_VARIANT_SCORES, scores)
    work.name_files(t.SUBTYPE_VARIANT_SCORES, further)


def _scores(work: Work, variant: str, classes: list[str], shards: dict[str, Path]) -> pl.DataFrame:
    # Under other models, an old shard may have been another variant's.
    known = rows_of_unchanged(
        work, t.SUBTYPE_VARIANT_SCORES, shards if _has_same_models(work) else {}
    )
    known, rows = known.filter(variant=variant), []
    for slide_id in shards.keys() - set(known["slide_id"]):
        by_class = zip(classes, *score_tiles(read_probabilities(shards[slide_id])), strict=True)
        rows += [(work.cohort, variant, slide_id, *each) for each in by_class]
    return known.vstack(t.SUBTYPE_VARIANT_SCORES.from_rows(rows))


def _has_same_models(work: Work) -> bool:
    reads = work.previous.reads.values() if work.previous else []
    before = {keys.get(SUBTYPE_MODEL.name) for keys in reads}
    return all(stored.key in before for stored in work.inputs[SUBTYPE_MODEL])
