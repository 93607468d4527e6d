"""Whether the risk score, or an HPC, means something else in a separate arm."""

from collections.abc import Iterator, Sequence

import polars as pl

from hpc_assets.errors import NotEstimableError
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.compositions import HPC_COMPOSITIONS, clr_of
from hpc_assets.pipeline.inputs.intake import OUTCOMES, PATIENTS
from hpc_assets.pipeline.inputs.training_set import follow_up
from hpc_assets.pipeline.models.cox import CHOSEN_RESOLUTION, chosen_resolution
from hpc_assets.pipeline.models.model_data import arm_groups
from hpc_assets.pipeline.models.nested import NESTED_SCORES
from hpc_assets.pipeline.models.risk import RISK_SCORES
from hpc_assets.pipeline.statistics.validation import pooled_score
from hpc_assets.survival.efron import Floats
from hpc_assets.survival.interaction import interaction

_CHECK = "arms_can_be_compared"
_KEY = ["cohort", "patient_id"]

ARM_INTERACTIONS = Table(
    "arm_interactions",
    "Cox models of one term, the arm and their product, for each group of separate arms.",
    (
        c.COHORT,
        Column("model", "VARCHAR", "The arm model, as in `hpc:treated`, whose arms are tested."),
        c.FINAL_FOLD,
        c.RESOLUTION,
        Column(
            "hpc", "INTEGER", "The HPC whose CLR is the term; null for model `hpc`'s score.", True
        ),
        Column("reference_arms", "VARCHAR", "The other validation arms, or else all other arms."),
        c.N_PATIENTS,
        c.N_EVENTS,
        Column("hazard_ratio_arm", "DOUBLE", "Per standard deviation of the term, in the arms."),
        Column("hazard_ratio_reference", "DOUBLE", "The same in the reference arms."),
        Column("ratio", "DOUBLE", "The first over the second. 1 is no interaction."),
        c.LOW,
        c.HIGH,
        Column("p", "DOUBLE", "Likelihood-ratio p-value of the product."),
        Column("q", "DOUBLE", "Benjamini-Hochberg over the HPCs; null for the score.", True),
    ),
    key=("cohort", "model", "fold", "resolution", "hpc"),
)


@Step(
    group="survival",
    writes=(ARM_INTERACTIONS,),
    reads=(HPC_COMPOSITIONS, RISK_SCORES, NESTED_SCORES, PATIENTS, OUTCOMES, CHOSEN_RESOLUTION),
    only_fold="all",
    settings=(
        "discovery",
        "survival.endpoint",
        "survival.separate_arms",
        "survival.validation_arms",
    ),
    checks={_CHECK: "Every group of separate arms, and its reference, has enough events."},
)
def arm_interactions(work: Work) -> None:
    """Tests of interaction with the arm, which two separate models do not give."""
    followed = (
        work.read(PATIENTS)
        .drop_nulls("arm")
        .with_columns(pl.col("arm").str.to_lowercase())
        .join(follow_up(work, OUTCOMES), on=_KEY)
        .join(work.read(HPC_COMPOSITIONS), on=_KEY, how="semi")
        .sort(_KEY)
    )
    parts = []
    for model, arms in arm_groups(work).items():
        for (cohort,), patients in followed.partition_by("cohort", as_dict=True).items():
            if patients["arm"].is_in(arms).any():
                with work.attempt(_CHECK, f"{model} in {cohort}"):
                    parts.append(_test_arms(work.at(cohort=cohort), model, arms, patients))
    work.write_parts(ARM_INTERACTIONS, parts)


def _test_arms(work: Work, model: str, arms: Sequence[str], patients: pl.DataFrame) -> pl.DataFrame:
    from scipy.stats import false_discovery_control

    others = set(patients["arm"]) - set(arms)
    reference = sorted(
        others & {arm.lower() for arm in work.study.survival.validation_arms} or others
    )
    if not reference:
        raise NotEstimableError(
            "No test of interaction: the cohort has no other arm with outcomes."
        )
    patients = patients.filter(pl.col("arm").is_in([*arms, *reference]))
    labels, rows = (work.cohort, model, "all", chosen_resolution(work)), []
    for hpc, tested, x in _terms(work, patients):
        with work.attempt(_CHECK, f"{model} in {work.cohort}"):
            found = interaction(x, tested["arm"].is_in(arms), tested["time_days"], tested["event"])
            counts = (tested.height, tested["event"].sum())
            rows.append((*labels, hpc, ", ".join(reference), *counts, *found, None))
    tests = ARM_INTERACTIONS.from_rows(rows)
    of_hpcs = tests.drop_nulls("hpc")
    q = pl.Series(false_discovery_control(of_hpcs["p"]), dtype=pl.Float64)
    return pl.concat([tests.filter(pl.col("hpc").is_null()), of_hpcs.with_columns(q=q)])


def _terms(work: Work, patients: pl.DataFrame) -> Iterator[tuple[int | None, pl.DataFrame, Floats]]:
    if work.cohort == work.study.discovery:
        scores = work.read(NESTED_SCORES).filter(model="hpc").select(*_KEY, score=pooled_score())
    else:
        unseen = work.read(RISK_SCORES).filter(model="hpc", is_training=False)
        scores = unseen.select(*_KEY, score="log_hazard")
    if (scored := patients.join(scores, on=_KEY, maintain_order="left")).height:
        yield None, scored, scored["score"].to_numpy()
    compositions = work.read(HPC_COMPOSITIONS).filter(cohort=work.cohort)
    for hpc, clr in enumerate(clr_of(patients, compositions, chosen_resolution(work)).T):
        yield hpc, patients, clr
