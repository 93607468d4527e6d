"""How well each model ranks patients, and whether it does so better than the baselines."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.inputs.intake import COHORTS, OUTCOMES
from hpc_assets.pipeline.models.cox import CHOSEN_MODEL
from hpc_assets.pipeline.models.further_models import ARM_MODELS, BASELINE_MODELS
from hpc_assets.pipeline.models.model_data import BASELINES
from hpc_assets.pipeline.statistics.validation import (
    GROUP,
    GROUP_KEY,
    VALIDATION_SCORES,
    Scored,
    scored_groups,
)
from hpc_assets.survival.evaluation import bootstrap_c, c_difference, harrell_c
from hpc_assets.survival.inference import LEAST_EVENTS

_CHECK = "cohorts_can_be_evaluated"

EVALUATION = Table(
    "evaluation",
    "How well each model ranks each cohort's outcomes.",
    (
        c.COHORT,
        c.MODEL,
        c.ENDPOINT,
        replace(
            c.KIND,
            description=f"{c.KIND.description} `selection`: the cross-validation score that chose "
            "the model, which is optimistic.",
        ),
        replace(c.N_PATIENTS, description="Patients evaluated."),
        c.N_EVENTS,
        Column("c_index", "DOUBLE", "Harrell's C; if nested, over pairs within a fold.", True),
        Column("c_low", "DOUBLE", "Start of the 95% bootstrap interval, widened if nested.", True),
        Column("c_high", "DOUBLE", "Its end.", True),
    ),
    key=("cohort", "model", "endpoint", "kind"),
)
C_DIFFERENCES = Table(
    "c_differences",
    "A model's C-index less a baseline's, on the patients that both have scored. The baselines "
    "are fitted on the discovery cohort, so another cohort's arm model has no row.",
    (
        *GROUP,
        Column("baseline", "VARCHAR", "`clinical` or `site`."),
        c.N_PATIENTS,
        c.N_EVENTS,
        Column("difference", "DOUBLE", "Above 0, the model ranks better. The bootstrap is paired."),
        c.LOW,
        c.HIGH,
    ),
    key=(*GROUP_KEY, "baseline"),
)


@Step(
    group="survival",
    writes=(EVALUATION, C_DIFFERENCES),
    reads=(VALIDATION_SCORES, COHORTS, CHOSEN_MODEL, BASELINE_MODELS, ARM_MODELS),
    also_reads=lambda study: (OUTCOMES,) if study.bundle else (),
    settings=("discovery", "seed", "survival.endpoint", "survival.bootstrap_draws"),
    checks={_CHECK: "Every other cohort has scored patients with events."},
    version=2,
)
def evaluation(work: Work) -> None:
    """Harrell's C of each model, nested and external, and its lead over the baselines."""
    groups = {(group.cohort, group.model): group for group in scored_groups(work)}
    if work.read(CHOSEN_MODEL)["alpha"].count():
        for cohort in _external_cohorts(work):
            nobody = Scored(cohort, "hpc", "external", VALIDATION_SCORES.empty())
            groups.setdefault((cohort, "hpc"), nobody)
    rows = [*_selection_scores(work), *(_c_index(work, groups[key]) for key in sorted(groups))]
    differences = [
        _difference(work, group, groups[group.cohort, baseline])
        for group in groups.values()
        for baseline in BASELINES
        if group.model not in BASELINES and (group.cohort, baseline) in groups
    ]
    work.write(EVALUATION, EVALUATION.from_rows(rows))
    work.write(C_DIFFERENCES, C_DIFFERENCES.from_rows(list(filter(None, differences))))


def _external_cohorts(work: Work) -> pl.Series:
    """With a bundle, a cohort may be there only to be scored."""
    if work.study.bundle:
        return work.read(OUTCOMES)["cohort"].unique()
    return work.read(COHORTS).filter(is_discovery=False)["cohort"]


def _selection_scores(work: Work) -> Iterator[tuple[object, ...]]:
    if work.study.bundle:
        return
    hpc = work.read(CHOSEN_MODEL).with_columns(cohort=pl.lit(work.cohort), model=pl.lit("hpc"))
    for models in (hpc, work.read(BASELINE_MODELS), work.read(ARM_MODELS)):
        for row in models.drop_nulls("alpha").iter_rows(named=True):
            score = (row["n_patients"], row["n_events"], row["selection_c_index"], None, None)
            yield (row["cohort"], row["model"], row["endpoint"], "selection", *score)


def _c_index(work: Work, group: Scored) -> tuple[object, ...]:
    settings, (time, event), score = work.study.survival, group.outcomes, group.rows["log_hazard"]
    c_index = interval = None
    if event.sum() >= LEAST_EVENTS:
        c_index = harrell_c(time, event, score, group.strata)
        interval = bootstrap_c(
            time, event, score, work.study.seed, settings.bootstrap_draws, group.strata
        )
    if c_index is None:
        message = (
            f"No C-index for {group.model}: {len(time)} independent patients have a score and an "
            f"outcome for '{settings.endpoint}', with {event.sum()} events, and it needs "
            f"{LEAST_EVENTS} that others outlive. Check the clinical table."
        )
        work.report(_CHECK, Problem(group.cohort, message))
    limits = (
        group.interval(c_index, *interval) if c_index is not None and interval else (None, None)
    )
    found = (len(time), event.sum(), c_index, *limits)
    return (group.cohort, group.model, settings.endpoint, group.kind, *found)


def _difference(work: Work, group: Scored, baseline: Scored) -> tuple[object, ...] | None:
    theirs = baseline.rows.select("patient_id", theirs="log_hazard")
    both = replace(group, rows=group.rows.join(theirs, on="patient_id", maintain_order="left"))
    (time, event), study = both.outcomes, work.study
    # A model fitted within a cohort would have an unfair start on a baseline fitted elsewhere.
    if event.sum() < LEAST_EVENTS or group.kind != baseline.kind:
        return None
    found = c_difference(
        time,
        event,
        both.rows["log_hazard"],
        both.rows["theirs"],
        study.seed,
        study.survival.bootstrap_draws,
        both.strata,
    )
    labels = (group.cohort, group.model, group.kind, baseline.model)
    if found is None:
        return None
    return (*labels, len(time), event.sum(), found[0], *both.interval(*found, bounds=(-1, 1)))
