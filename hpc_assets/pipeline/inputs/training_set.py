"""What every fit may use, pinned so that new slides and follow-up move no model."""

import polars as pl

from hpc_assets.errors import StudyError
from hpc_assets.folders import find_files
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.inputs.intake import OUTCOMES, PATIENTS
from hpc_assets.pipeline.inputs.pins import PIN_CHECK, REFIT, pin
from hpc_assets.pipeline.inputs.roster import clinical_of, list_patients, list_slides
from hpc_assets.slides.files import content_hash

TRAINING_SET = Table(
    "training_set",
    "The discovery slides pinned for fitting, by content.",
    (c.COHORT, c.SLIDE_ID, c.PATIENT_ID, c.SHA256, c.MPP),
    key=("cohort", "slide_id"),
)
TRAINING_PATIENTS = PATIENTS.again("training_patients", "The pinned slides' patients, as pinned.")
TRAINING_OUTCOMES = OUTCOMES.again("training_outcomes", "Their follow-up, as pinned.")
TRAINING_SITES = Table(
    "training_sites",
    "The site of each pinned patient.",
    (c.PATIENT_ID, c.SITE),
    key=("patient_id",),
)
ENCODER_WEIGHTS = Table(
    "encoder_weights",
    "The files that `encoder.weights` names, if any.",
    (Column("file_sha256", "VARCHAR", "The SHA-256 of one of them."),),
    key=("file_sha256",),
)


@Step(
    group="fit",
    writes=(TRAINING_SET, TRAINING_PATIENTS, TRAINING_OUTCOMES, ENCODER_WEIGHTS),
    settings=("discovery",),
    checks=PIN_CHECK,
    always_runs=True,
    lock="headers",
)
def training_set(work: Work) -> None:
    """The discovery slides, patients and outcomes that models are fitted on.

    The first run pins them. Only `hpc run --refit`, or the `refit` job, pins them again.
    """
    now = _read_discovery(work)
    if work.previous is None or work.refit:
        if now[TRAINING_SET].is_empty():
            raise StudyError(
                f"No slide in {work.study.cohorts[work.cohort].folder} can be used, so there is "
                "nothing to fit on. `hpc check` gives the reason for each."
            )
    elif (pinned := work.previous.settings["discovery"]) != work.cohort:
        raise StudyError(f"The models are fitted on '{pinned}', not '{work.cohort}'. {REFIT}.")
    for table, frame in now.items():
        pin(work, table, frame)
    work.write(ENCODER_WEIGHTS, ENCODER_WEIGHTS.from_rows(_weight_hashes(work)))


@Step(group="fit", writes=(TRAINING_SITES,), reads=(TRAINING_PATIENTS,))
def training_sites(work: Work) -> None:
    """The pinned patients' sites alone, so that a corrected age or stage refits no atlas."""
    work.write(TRAINING_SITES, work.read(TRAINING_PATIENTS).select("patient_id", "site"))


def follow_up(work: Work, table: Table) -> pl.DataFrame:
    return work.read(table).filter(endpoint=work.study.survival.endpoint).drop("endpoint")


def _read_discovery(work: Work) -> dict[Table, pl.DataFrame]:
    clinical = clinical_of(work)
    usable = list_slides(work, clinical).slides.filter(status="pending")
    frames = {
        TRAINING_SET: usable.select("slide_id", "patient_id", "sha256", "mpp"),
        TRAINING_PATIENTS: list_patients(usable, clinical),
        TRAINING_OUTCOMES: clinical.outcomes if clinical else OUTCOMES.empty(),
    }
    return {
        table: frame.join(usable, on="patient_id", how="semi").with_columns(
            cohort=pl.lit(work.cohort)
        )
        for table, frame in frames.items()
    }


def _weight_hashes(work: Work) -> list[tuple[str]]:
    """Like a setting, they are not pinned: other weights under the same name are another model."""
    path = work.study.encoder.weights
    if not (path and path.exists()):
        return []
    suffixes = {".json", ".safetensors", ".bin", ".pth", ".pt"}
    files = find_files(path, suffixes, "model") if path.is_dir() else [path]
    return [(sha256,) for sha256 in set(map(content_hash, files))]
