"""The other cohorts' patients that arm models are fitted on: pinned, tiled and composed."""

from pathlib import Path

import polars as pl

from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.artefact_filter import FILTER, flag_slides
from hpc_assets.pipeline.hpcs.atlas import ATLAS, VOTE_VERSION, label_slides
from hpc_assets.pipeline.hpcs.compositions import HPC_COMPOSITIONS, compose
from hpc_assets.pipeline.images.embeddings import embed_slides
from hpc_assets.pipeline.images.encoder import ENCODER
from hpc_assets.pipeline.images.packing import PIXEL_SETTINGS, VERSION
from hpc_assets.pipeline.images.pixels import STAIN_SETTINGS
from hpc_assets.pipeline.images.retries import retried_in
from hpc_assets.pipeline.images.tiles import PINNED_SLIDES_CHECK, SLIDE_TILING, pack_pinned
from hpc_assets.pipeline.inputs.overlap import shared_patients
from hpc_assets.pipeline.inputs.pins import PIN_CHECK, former, pin_each
from hpc_assets.pipeline.inputs.roster import clinical_of, list_patients, list_slides
from hpc_assets.pipeline.inputs.training_set import TRAINING_SET

_ARM = Column("arm", "VARCHAR", "Trial arm, in lower case.")

TRAINING_ARMS = Table(
    "training_arms",
    "The other cohorts' slides in `survival.separate_arms`, pinned by content.",
    (c.COHORT, _ARM, c.SLIDE_ID, c.PATIENT_ID, c.SHA256, c.MPP),
    key=("cohort", "slide_id"),
)
TRAINING_ARM_OUTCOMES = Table(
    "training_arm_outcomes",
    "Their patients' follow-up, as pinned, with what their folds are balanced on.",
    (
        c.COHORT,
        _ARM,
        c.PATIENT_ID,
        Column("stage", "VARCHAR", "`I` to `IV`.", True),
        c.SITE,
        c.ENDPOINT,
        c.TIME_DAYS,
        c.EVENT,
    ),
    key=("cohort", "patient_id", "endpoint"),
)
_PINS = (TRAINING_ARMS, TRAINING_ARM_OUTCOMES)
ARM_TILING = SLIDE_TILING.again("arm_tiling", "How the pinned arm slides' tiling went.")
ARM_COMPOSITIONS = HPC_COMPOSITIONS.again(
    "arm_compositions", "The pinned arm patients' compositions, in fold `all`'s HPCs."
)


@Step(
    group="fit",
    writes=(*_PINS, *map(former, _PINS)),
    reads=(TRAINING_SET,),
    settings=("survival.separate_arms",),
    checks=PIN_CHECK,
    always_runs=True,
    lock="headers",
)
def training_arms(work: Work) -> None:
    """The slides and outcomes of other cohorts' separate arms, pinned when each is first found."""
    study = work.study
    arms = sorted({arm.lower() for group in study.survival.separate_arms for arm in group})
    cohorts = [name for name in study.cohorts if name != study.discovery and arms]
    wanted = pl.DataFrame(
        [(cohort, arm) for cohort in cohorts for arm in arms],
        dict.fromkeys(("cohort", "arm"), pl.String),
        orient="row",
    )
    found = [_read_arms(work.at(cohort=cohort), arms) for cohort in cohorts]
    for table in _PINS:
        parts = (each[table].select(table.schema.names()) for each in found if each)
        pin_each(work, table, pl.concat([table.empty(), *parts], how="vertical_relaxed"), wanted)


@Step(
    group="fit",
    writes=(ARM_TILING,),
    reads=(TRAINING_ARMS,),
    settings=PIXEL_SETTINGS,
    checks=PINNED_SLIDES_CHECK,
    version=VERSION,
    runs_on_refit=True,
    retries=retried_in(ARM_TILING),
    lock="tiling",
)
def arm_tiling(work: Work) -> None:
    """Tissue tiles of the pinned arm slides."""
    parts = (
        pack_pinned(work.at(cohort=cohort), slides).with_columns(cohort=pl.lit(cohort))
        for (cohort,), slides in work.read(TRAINING_ARMS)
        .partition_by("cohort", as_dict=True)
        .items()
    )
    work.write_parts(ARM_TILING, parts)


@Step(
    group="fit",
    writes=(ARM_COMPOSITIONS,),
    reads=(TRAINING_ARMS, ARM_TILING, ENCODER, *FILTER, ATLAS),
    only_fold="all",
    settings=("survival.min_tiles", *STAIN_SETTINGS),
    version=VOTE_VERSION,
    lock="device",
)
def arm_compositions(work: Work) -> None:
    """The pinned arm patients' compositions. The per-slide files are shared with their cohort."""
    counted: list[Path] = []
    for (cohort,), tiling in work.read(ARM_TILING).partition_by("cohort", as_dict=True).items():
        local = work.at(cohort=cohort)
        embeddings = embed_slides(local, tiling)
        labels, votes = label_slides(local, embeddings, flag_slides(local, embeddings, tiling))
        counted += (votes or labels).values()
    work.write(ARM_COMPOSITIONS, compose(work, counted, work.paths(TRAINING_ARMS)))


def _read_arms(work: Work, arms: list[str]) -> dict[Table, pl.DataFrame]:
    clinical = clinical_of(work)
    if clinical is None or not clinical.patients["arm"].str.to_lowercase().is_in(arms).any():
        return {}
    slides = list_slides(work, clinical).slides
    # Their outcomes are in the discovery cohort's models already.
    shared = shared_patients(slides, work.read(TRAINING_SET))
    slides = slides.filter(~pl.col("patient_id").is_in(list(shared)), status="pending")
    patients = (
        list_patients(slides, clinical)
        .with_columns(pl.col("arm").str.to_lowercase(), cohort=pl.lit(work.cohort))
        .filter(pl.col("arm").is_in(arms))
        .join(slides, on="patient_id", how="semi")
    )
    return {
        TRAINING_ARMS: slides.join(patients, on="patient_id"),
        TRAINING_ARM_OUTCOMES: patients.join(clinical.outcomes, on="patient_id"),
    }
