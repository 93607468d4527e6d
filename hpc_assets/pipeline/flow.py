"""How far each patient got, from the clinical table to the evaluation."""

import polars as pl

from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.compositions import HPC_COMPOSITIONS
from hpc_assets.pipeline.images.tiles import SLIDE_TILING
from hpc_assets.pipeline.inputs.intake import OUTCOMES, PATIENTS, SLIDES
from hpc_assets.pipeline.inputs.overlap import shared_patients
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET, follow_up
from hpc_assets.pipeline.statistics.validation import VALIDATION_SCORES, is_in_validation_arms

_KEY = ("cohort", "patient_id")

PATIENT_FLOW = Table(
    "patient_flow",
    "How far each patient got, and why no further.",
    (
        c.COHORT,
        c.PATIENT_ID,
        Column(
            "reached",
            "VARCHAR",
            "The last of `listed`, `tiled`, `composed`, `followed` (has an outcome) and "
            "`evaluated` (has a validation score from `hpc` or an arm model).",
        ),
        Column("reason", "VARCHAR", "Why they are not in the next.", True),
    ),
    key=_KEY,
)


@Step(
    group="report",
    writes=(PATIENT_FLOW,),
    reads=(
        PATIENTS,
        SLIDES,
        SLIDE_TILING,
        HPC_COMPOSITIONS,
        OUTCOMES,
        TRAINING_SET,
        VALIDATION_SCORES,
    ),
    only_fold="all",
    settings=("discovery", "survival.endpoint", "survival.min_tiles", "survival.validation_arms"),
)
def patient_flow(work: Work) -> None:
    """The reason for which each patient who is not evaluated was left out."""
    settings, slides, pinned = work.study.survival, work.read(SLIDES), work.read(TRAINING_SET)
    tiled = slides.join(
        work.read(SLIDE_TILING).filter(status="done"), on=["cohort", "slide_id"], how="semi"
    )
    evaluated = work.read(VALIDATION_SCORES).filter(pl.col("model").str.starts_with("hpc"))
    is_discovery = pl.col("cohort") == work.study.discovery
    shared = pl.concat(
        part.filter(pl.col("patient_id").is_in(list(shared_patients(part, pinned))))
        for part in slides.partition_by("cohort")
    )
    stops = [
        # First, since a pinned patient is evaluated whatever today's files say.
        (_is_in(evaluated), "evaluated", None),
        (~_is_in(slides), "listed", "no slide"),
        (~_is_in(tiled), "listed", "no slide gave tiles"),
        (~_is_in(work.read(HPC_COMPOSITIONS)), "tiled", f"under {settings.min_tiles} clean tiles"),
        (~_is_in(follow_up(work, OUTCOMES)), "composed", f"no '{settings.endpoint}' outcome"),
        (~is_discovery & _is_in(shared), "followed", "also in the discovery cohort"),
        (~is_discovery & ~is_in_validation_arms(work), "followed", "not in a validation arm"),
        (is_discovery & _is_in(evaluated, ("cohort",)), "followed", "added since the last refit"),
        (pl.lit(True), "followed", "no model could be evaluated"),
    ]
    first = pl.coalesce(pl.when(test).then(position) for position, (test, *_) in enumerate(stops))
    columns = {
        name: first.replace_strict(
            {at: stop[field] for at, stop in enumerate(stops)}, return_dtype=pl.String
        )
        for field, name in ((1, "reached"), (2, "reason"))
    }
    work.write(PATIENT_FLOW, work.read(PATIENTS).select(*_KEY, **columns))


def _is_in(frame: pl.DataFrame, key: tuple[str, ...] = _KEY) -> pl.Expr:
    return pl.struct(key).is_in(frame.select(key).drop_nulls().unique().to_struct().implode())
