"""High against low risk: survival curves, the log-rank test, and adjusted hazard ratios."""

from dataclasses import replace

import polars as pl

from hpc_assets.errors import NotEstimableError, Problem
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.inputs.covariates import TRAINING_COVARIATES, covariates_of
from hpc_assets.pipeline.inputs.intake import COVARIATES, PATIENTS
from hpc_assets.pipeline.inputs.training_set import TRAINING_PATIENTS
from hpc_assets.pipeline.models.model_data import BASELINES
from hpc_assets.pipeline.statistics.validation import (
    GROUP,
    GROUP_KEY,
    VALIDATION_SCORES,
    Scored,
    scored_groups,
)
from hpc_assets.survival import curves
from hpc_assets.survival.cox_table import cox_table
from hpc_assets.survival.inference import LEAST_EVENTS
from hpc_assets.survival.shared_training import corrected_p, widened_ratio

_LEVEL = 0.05
_REFERENCE = {"risk_group": "low"}
_CHI2 = Column("chi2", "DOUBLE", "The test's statistic.")
_P = Column("p", "DOUBLE", "Its p-value.")
_CORRECTED = (
    Column(
        "corrected_p",
        "DOUBLE",
        "For a nested risk group, use this in place of `p`, which is too small because the "
        "folds share training patients. Otherwise null.",
        True,
    ),
    Column("corrected_low", "DOUBLE", "Likewise in place of `low`.", True),
    Column("corrected_high", "DOUBLE", "Likewise in place of `high`.", True),
)
_COVARIATE = Column("covariate", "VARCHAR", "`risk_group`, or a clinical column.")

KAPLAN_MEIER = Table(
    "kaplan_meier",
    "Survival of each risk group, with log-log intervals.",
    (
        *GROUP,
        c.RISK_GROUP,
        Column("time_days", "DOUBLE", "A day on which someone had an event or was censored."),
        Column("n_at_risk", "INTEGER", "Patients followed up to that day or later."),
        replace(c.N_EVENTS, description="Events on that day."),
        Column("n_censored", "INTEGER", "Patients censored on that day."),
        Column("survival", "DOUBLE", "Share without an event by the end of that day."),
        c.LOW,
        c.HIGH,
    ),
    key=(*GROUP_KEY, "risk_group", "time_days"),
)
LOG_RANK = Table(
    "log_rank",
    "The log-rank test of high against low risk, and their unadjusted hazard ratio.",
    (
        *GROUP,
        c.N_PATIENTS,
        c.N_EVENTS,
        _CHI2,
        _P,
        Column("hazard_ratio", "DOUBLE", "High over low; null if it has no finite estimate.", True),
        c.LOW,
        c.HIGH,
        *_CORRECTED,
    ),
    key=GROUP_KEY,
)
HAZARD_RATIOS = Table(
    "hazard_ratios",
    "An ordinary Cox model of the risk group and the clinical covariates, on complete cases.",
    (
        *GROUP,
        _COVARIATE,
        Column("level", "VARCHAR", "The category; null for a number, or a linear stage.", True),
        Column("reference", "VARCHAR", "The category that it is compared with.", True),
        replace(c.N_PATIENTS, description="Patients in the category, or else in the model."),
        c.N_EVENTS,
        Column("hazard_ratio", "DOUBLE", "Against the reference, or else per unit.", True),
        c.LOW,
        c.HIGH,
        Column("p", "DOUBLE", "Wald's p-value."),
        *_CORRECTED,
    ),
    key=(*GROUP_KEY, "covariate", "level"),
)
PROPORTIONAL_HAZARDS = Table(
    "proportional_hazards",
    "Whether each of those hazard ratios changes with time, by the score test of R's `cox.zph`.",
    (
        *GROUP,
        replace(_COVARIATE, description="The covariate; null for all together.").or_null(),
        replace(c.N_PATIENTS, description="Patients in the model."),
        c.N_EVENTS,
        _CHI2.or_null(),
        Column("df", "INTEGER", "Degrees of freedom."),
        _P.or_null(),
    ),
    key=(*GROUP_KEY, "covariate"),
)


@Step(
    group="survival",
    writes=(KAPLAN_MEIER, LOG_RANK),
    reads=(VALIDATION_SCORES,),
    checks={"risk_groups_can_be_compared": "Each model has two risk groups, and enough events."},
)
def kaplan_meier(work: Work) -> None:
    """Kaplan-Meier curves and the log-rank test of high against low risk."""
    steps, tests = [], []
    for group in (group for group in scored_groups(work) if group.model != "site"):
        for (risk_group,), part in group.rows.partition_by("risk_group", as_dict=True).items():
            curve = curves.kaplan_meier(part["time_days"], part["event"])
            steps.append(group.label(curve).with_columns(risk_group=pl.lit(risk_group)))
        with work.attempt("risk_groups_can_be_compared", str(group)):
            tests.append(_compare(work, group))
    work.write_parts(KAPLAN_MEIER, steps)
    work.write(LOG_RANK, LOG_RANK.from_rows(tests))


@Step(
    group="survival",
    writes=(HAZARD_RATIOS, PROPORTIONAL_HAZARDS),
    reads=(VALIDATION_SCORES, PATIENTS, COVARIATES, TRAINING_PATIENTS, TRAINING_COVARIATES),
    settings=("discovery", "survival.covariates"),
    checks={
        "multivariable_models_are_whole": "Each was fitted with all its terms, on enough events.",
        "hazards_are_proportional": f"No risk group's test, and no global test, has p < {_LEVEL}.",
    },
)
def hazard_ratios(work: Work) -> None:
    """What the risk group adds to the clinical covariates, with a proportional-hazards test."""
    terms, tests, check = [], [], "multivariable_models_are_whole"
    for group in (group for group in scored_groups(work) if group.model not in BASELINES):
        is_pinned = group.cohort == work.study.discovery
        tables = (TRAINING_PATIENTS, TRAINING_COVARIATES) if is_pinned else (PATIENTS, COVARIATES)
        clinical = covariates_of(work, group.rows, *tables)
        covariates = group.rows.select("risk_group").with_columns(
            clinical[name] for name in work.study.survival.covariates
        )
        with work.attempt(check, str(group)):
            table = cox_table(covariates, *group.outcomes, _REFERENCE)
            work.report(check, *(Problem(str(group), note) for note in table.notes))
            risk = table.terms.filter(covariate="risk_group")["p", "hazard_ratio", "low", "high"]
            corrected = {
                column.name: pl.when(covariate="risk_group").then(pl.lit(value, pl.Float64))
                for column, value in zip(_CORRECTED, _corrected(group, *risk.row(0)), strict=True)
            }
            terms.append(group.label(table.terms).with_columns(**corrected))
            sizes = {"n_patients": table.n_patients, "n_events": table.n_events}
            tests.append(group.label(table.proportional_hazards).with_columns(**sizes))
            _report_drifting_hazards(work, group, table.proportional_hazards)
    work.write_parts(HAZARD_RATIOS, terms)
    work.write_parts(PROPORTIONAL_HAZARDS, tests)


def _compare(work: Work, group: Scored) -> tuple[object, ...]:
    time, event = group.outcomes
    if event.sum() < LEAST_EVENTS:
        raise NotEstimableError(
            f"No log-rank test: it needs {LEAST_EVENTS} events, and has {event.sum()}. "
            "Add follow-up."
        )
    test, ratio = curves.log_rank(time, event, group.rows["risk_group"]), (None, None, None)
    with work.attempt("risk_groups_can_be_compared", str(group)):
        terms = cox_table(group.rows.select("risk_group"), time, event, _REFERENCE).terms
        ratio = terms["hazard_ratio", "low", "high"].row(0)
    found = (len(time), event.sum(), test.chi2, test.p, *ratio, *_corrected(group, test.p, *ratio))
    return (group.cohort, group.model, group.kind, *found)


def _corrected(
    group: Scored, p: float, ratio: float | None, low: float | None, high: float | None
) -> tuple[float | None, ...]:
    if group.kind != "nested":
        return None, None, None
    limits = widened_ratio(ratio, low, high) if ratio and low and high else (None, None)
    return corrected_p(p), *limits


def _report_drifting_hazards(work: Work, group: Scored, tests: pl.DataFrame) -> None:
    for covariate, p in tests.filter(pl.col("p") < _LEVEL)["covariate", "p"].rows():
        if covariate in (None, "risk_group"):
            message = (
                f"The hazards of {'the risk groups' if covariate else 'the whole model'} are not "
                f"proportional (p = {p:.2g}). Read its hazard ratios as averages over time."
            )
            work.report("hazards_are_proportional", Problem(str(group), message))
