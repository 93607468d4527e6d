"""Survival by class: log-rank tests, and Cox models that one class cannot spoil for the rest.

`rows` always has a row for each patient, with `subtype`, `time_days` and `event`.
"""

from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import polars as pl
from scipy.sparse.csgraph import connected_components

from hpc_assets.errors import NotEstimableError
from hpc_assets.subtypes.fdr import q_values
from hpc_assets.survival import design
from hpc_assets.survival.cox_table import CoxTable, cox_table
from hpc_assets.survival.curves import log_rank
from hpc_assets.survival.inference import LEAST_EVENTS

_TERM = "Subtype"
"""No covariate has this name, since theirs are in lower case."""
_RATIO = ("hazard_ratio", "low", "high")
_TESTS = pl.Schema(
    dict.fromkeys(("subtype", "versus"), pl.String())
    | dict.fromkeys(("n_patients", "n_events", "df"), pl.Int64())
    | dict.fromkeys(("chi2", "p", *_RATIO), pl.Float64())
)


@dataclass(frozen=True)
class ClassRatios:
    classes: pl.DataFrame
    """subtype, n_patients, n_events, hazard_ratio, low, high, p. Estimates may be null."""
    proportional_p: float | None
    adjusted_for: list[str]
    notes: list[str]


def log_rank_tests(rows: pl.DataFrame, reference: str) -> pl.DataFrame:
    """All classes together, with no `subtype`, then each pair on its own patients.

    A pair's ratio is the hazard of `subtype` over that of `versus`, and `q` is over the pairs.
    """
    classes = sorted(set(rows["subtype"]), key=lambda name: (name != reference, name))
    tests = [_sizes(rows) | _test(rows)]
    for versus, subtype in combinations(classes, 2):
        pair = rows.filter(pl.col("subtype").is_in([subtype, versus]))
        found = {"subtype": subtype, "versus": versus} | _sizes(pair)
        with suppress(NotEstimableError):
            found |= _test(pair)
            ratio = class_ratios(pair, versus).classes.filter(subtype=subtype)
            found |= ratio.select(_RATIO).row(0, named=True)
        tests.append(found)
    frame = pl.DataFrame(tests, _TESTS)
    return frame.with_columns(q=q_values(frame["p"].set(frame["subtype"].is_null(), None)))


def class_ratios(
    rows: pl.DataFrame, reference: str, covariates: pl.DataFrame | None = None
) -> ClassRatios:
    """One Cox model of every class against `reference`, on the complete cases."""
    columns = rows.select(pl.col("subtype").alias(_TERM)).with_columns(
        [] if covariates is None else covariates.get_columns()
    )
    cases = rows.filter(_is_complete(columns))
    finite = _comparable(cases, reference)
    is_kept = rows["subtype"].is_in(finite)
    kept = rows.filter(is_kept)
    table = cox_table(columns.filter(is_kept), kept["time_days"], kept["event"], {_TERM: reference})
    infinite = _counts(cases.filter(~pl.col("subtype").is_in(finite)))
    apart = f"its follow-up ends before the first event of {reference}, or the reverse"
    notes = [
        f"{subtype} is left out, because its hazard ratio is not finite: "
        f"{apart if events else 'it has no event'}."
        for subtype, _, events in infinite.rows()
    ]
    classes = pl.concat([_fitted(table, reference), infinite], how="diagonal_relaxed")
    return ClassRatios(
        classes.sort("subtype"),
        table.proportional_hazards.filter(covariate=_TERM)["p"].item(),
        [name for name in table.terms["covariate"].unique(maintain_order=True) if name != _TERM],
        notes + table.notes,
    )


def _sizes(rows: pl.DataFrame) -> dict[str, object]:
    return {"n_patients": len(rows), "n_events": rows["event"].sum()}


def _test(rows: pl.DataFrame) -> dict[str, object]:
    if (events := rows["event"].sum()) < LEAST_EVENTS:
        raise NotEstimableError(
            f"A test needs {LEAST_EVENTS} events, and the {len(rows)} patients have {events}. "
            "Add patients or follow-up."
        )
    return log_rank(rows["time_days"], rows["event"], rows["subtype"])._asdict()


def _is_complete(columns: pl.DataFrame) -> pl.Series:
    usable, _ = design.usable_covariates(columns)
    return pl.Series(np.all([design.is_known(columns[name]) for name in {_TERM, *usable}], axis=0))


def _comparable(rows: pl.DataFrame, reference: str) -> list[str]:
    """The classes with a finite hazard ratio to `reference`.

    Each must have an event while the other is at risk, directly or through further classes. As
    another class's ratio runs off to 0 or infinity, its patients drop out of these classes' risk
    sets, so to leave them out gives the limit of the whole model.
    """
    time = pl.col("time_days")
    spans = rows.group_by("subtype").agg(first=time.filter("event").min(), last=time.max())
    first, last = spans["first"].fill_null(np.inf).to_numpy(), spans["last"].to_numpy()
    if reference not in spans.drop_nulls("first")["subtype"]:
        raise NotEstimableError(
            f"The model has no event in the reference class, {reference}, so no hazard ratio "
            "against it is finite. Read the pairwise ratios, or add patients or follow-up."
        )
    _, part = connected_components(first[:, None] <= last, connection="strong")
    finite = spans["subtype"].filter(part == part[spans["subtype"].to_list().index(reference)])
    if len(finite) < 2:
        raise NotEstimableError(
            f"No other class has a finite hazard ratio against {reference}, since each must have "
            "an event while the other is at risk. Add patients or follow-up."
        )
    return finite.to_list()


def _counts(rows: pl.DataFrame) -> pl.DataFrame:
    counts = rows.group_by("subtype").agg(n_patients=pl.len(), n_events=pl.sum("event"))
    return counts.sort("subtype")


def _fitted(table: CoxTable, reference: str) -> pl.DataFrame:
    terms = table.terms.filter(covariate=_TERM).rename({"level": "subtype"})
    own = {
        "subtype": [reference],
        "n_patients": [table.n_patients - terms["n_patients"].sum()],
        "n_events": [table.n_events - terms["n_events"].sum()],
    }
    return pl.concat([terms.drop("covariate", "reference"), pl.DataFrame(own)], how="diagonal")
