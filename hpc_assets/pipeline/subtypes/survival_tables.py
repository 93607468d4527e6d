"""The tables of survival by subtype."""

from dataclasses import replace

from hpc_assets.lake.schema import Column, Table
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.statistics.risk_groups import KAPLAN_MEIER
from hpc_assets.pipeline.subtypes.tables import SUBTYPE

_ANALYSIS = (
    c.COHORT,
    c.ENDPOINT,
    Column(
        "grouping",
        "VARCHAR",
        "`label` or `image`: the classified patients, by their label or their call. `image_all`: "
        "all patients, by their call. `first_section` or `second_section`: those with two slides, "
        "by that slide's call.",
    ),
)
_KEY = ("cohort", "endpoint", "grouping")
_CURVE = ("time_days", "n_at_risk", "n_events", "n_censored", "survival", "low", "high")

SUBTYPE_KAPLAN_MEIER = Table(
    "subtype_kaplan_meier",
    "Survival of each subtype, with log-log intervals.",
    (*_ANALYSIS, SUBTYPE, *(column for column in KAPLAN_MEIER.columns if column.name in _CURVE)),
    key=(*_KEY, "subtype", "time_days"),
)
SUBTYPE_LOG_RANK = Table(
    "subtype_log_rank",
    "The log-rank test of all subtypes together, and of each pair with its hazard ratio.",
    (
        *_ANALYSIS,
        replace(SUBTYPE, description="One of the pair; null for all together.").or_null(),
        Column("versus", "VARCHAR", "The other.", True),
        c.N_PATIENTS,
        c.N_EVENTS,
        Column("chi2", "DOUBLE", "The statistic; null for a pair with too few events.", True),
        Column("df", "INTEGER", "Degrees of freedom.", True),
        Column("p", "DOUBLE", "Its p-value.", True),
        Column("q", "DOUBLE", "Benjamini-Hochberg over the grouping's pairs.", True),
        Column(
            "hazard_ratio",
            "DOUBLE",
            "`subtype` over `versus`, from a Cox model of the pair; null if it is not finite.",
            True,
        ),
        c.LOW,
        c.HIGH,
    ),
    key=(*_KEY, "subtype", "versus"),
)
SUBTYPE_HAZARD_RATIOS = Table(
    "subtype_hazard_ratios",
    "Cox models of the subtype, alone and with `survival.covariates` on complete cases.",
    (
        *_ANALYSIS,
        Column("is_adjusted", "BOOLEAN", "The model has covariates."),
        SUBTYPE,
        Column("reference", "VARCHAR", "The class that the cohort's models compare it with."),
        replace(c.N_PATIENTS, description="The class's patients."),
        c.N_EVENTS,
        Column("hazard_ratio", "DOUBLE", "Null for the reference, or if it is not finite.", True),
        c.LOW,
        c.HIGH,
        Column("p", "DOUBLE", "Wald's p-value.", True),
        Column(
            "proportional_p",
            "DOUBLE",
            "Whether the classes' ratios change with time, by the score test of R's `cox.zph`.",
            True,
        ),
        Column("adjusted_for", "VARCHAR", "The covariates that could enter, with commas.", True),
    ),
    key=(*_KEY, "is_adjusted", "subtype"),
)
SUBTYPE_FOLLOW_UP = Table(
    "subtype_follow_up",
    "Whether each patient with a call is in those analyses, for each endpoint of their cohort.",
    (
        c.COHORT,
        c.ENDPOINT,
        c.PATIENT_ID,
        Column(
            "left_out",
            "VARCHAR",
            "Null if they are. Otherwise their role, `shared` or `calibration`; `arm`, if outside "
            "`survival.validation_arms`; or `no_outcome`.",
            True,
        ),
    ),
    key=("cohort", "endpoint", "patient_id"),
)
