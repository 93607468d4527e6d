"""The clinical covariates of `survival.covariates`, as pinned and as one wide frame."""

import polars as pl

from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline.inputs.intake import COVARIATES
from hpc_assets.pipeline.inputs.pins import PIN_CHECK, former, pin_each
from hpc_assets.pipeline.inputs.roster import clinical_of
from hpc_assets.pipeline.inputs.training_set import TRAINING_PATIENTS
from hpc_assets.study.settings import PATIENT_COLUMNS

TRAINING_COVARIATES = COVARIATES.again(
    "training_covariates", "The pinned patients' further clinical columns, as pinned."
)


@Step(
    group="fit",
    writes=(TRAINING_COVARIATES, former(TRAINING_COVARIATES)),
    reads=(TRAINING_PATIENTS,),
    settings=("survival.covariates",),
    checks=PIN_CHECK,
    always_runs=True,
)
def training_covariates(work: Work) -> None:
    """The pinned patients' further clinical columns, each pinned when it is first found."""
    clinical, names = clinical_of(work), work.study.survival.further_covariates
    now = (clinical.covariates if clinical else COVARIATES.empty()).with_columns(
        cohort=pl.lit(work.cohort)
    )
    pinned_patients = now.join(work.read(TRAINING_PATIENTS), on="patient_id", how="semi")
    wanted = pl.Series("covariate", names, pl.String).to_frame()
    pin_each(work, TRAINING_COVARIATES, pinned_patients, wanted)


def covariates_of(work: Work, ids: pl.DataFrame, standard: Table, further: Table) -> pl.DataFrame:
    """A column for each covariate and for `site`, with a row for each patient of `ids`."""
    key = ["cohort", "patient_id"]

    def aligned(frame: pl.DataFrame) -> pl.DataFrame:
        return ids.select(key).join(frame, on=key, how="left", maintain_order="left")

    patients, values = aligned(work.read(standard)), work.read(further)
    columns = {"site": patients["site"]}
    for name in work.study.survival.covariates:
        if name in PATIENT_COLUMNS:
            columns[name] = patients[name]
        else:
            known = aligned(values.filter(covariate=name))
            columns[name] = known["level" if known["level"].count() else "number"]
    return pl.DataFrame(columns)
