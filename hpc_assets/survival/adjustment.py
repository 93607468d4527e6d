"""Which covariates and patients an unpenalised Cox model can use, and how each covariate enters."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.errors import NotEstimableError
from hpc_assets.survival import design
from hpc_assets.survival.design import Term
from hpc_assets.survival.efron import Floats
from hpc_assets.survival.inference import LEAST_EVENTS, is_identifiable

Flags = NDArray[np.bool_]

_STAGES = [Term("stage", level) for level in ("I", "II", "III", "IV")]


@dataclass(frozen=True)
class Coded:
    """One covariate's columns, for the complete cases."""

    terms: list[Term]
    x: Floats
    reference: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class Adjustment:
    is_complete: Flags
    covariates: list[Coded]
    notes: list[str]


def adjustment(
    frame: pl.DataFrame,
    time: Floats,
    event: Flags,
    strata: NDArray[np.intp],
    references: Mapping[str, str],
) -> Adjustment:
    """Leaves out the covariates that cannot be estimated. The first column must stay."""
    first = frame.columns[0]
    _require_events(event, "patients", "Add patients or follow-up.")
    names, left_out = design.usable_covariates(frame)
    while first not in left_out:
        is_complete = np.all([design.is_known(frame[name]) for name in names], axis=0)
        _require_events(
            event[is_complete],
            "patients with every covariate known",
            "Fill in the missing values, or adjust for fewer covariates.",
        )
        cases = frame.select(names).filter(is_complete)
        coded, faults = _code_all(
            cases, time[is_complete], event[is_complete], strata[is_complete], references
        )
        if not faults:
            return Adjustment(is_complete, coded, _notes(left_out, coded, is_complete))
        # One at a time, the first column last: the patients who come back may mend the others.
        name = list(faults)[-1]
        left_out[name] = faults[name]
        names.remove(name)
    raise NotEstimableError(
        f"The hazard ratio of {first} cannot be estimated, because {left_out[first]}. "
        "Check its values, or add patients or follow-up."
    )


def _require_events(event: Flags, who: str, next_step: str) -> None:
    if event.sum() < LEAST_EVENTS:
        raise NotEstimableError(
            f"A Cox model needs {LEAST_EVENTS} events, and the {len(event)} {who} have "
            f"{event.sum()}. {next_step}"
        )


def _code_all(
    cases: pl.DataFrame,
    time: Floats,
    event: Flags,
    strata: NDArray[np.intp],
    references: Mapping[str, str],
) -> tuple[list[Coded], dict[str, str]]:
    """The covariates that can enter, and why each of the others cannot."""
    coded: list[Coded] = []
    faults = {}
    for column in cases.iter_columns():
        result = _code(column, event, references.get(column.name))
        if isinstance(result, str):
            faults[column.name] = result
        elif not is_identifiable(result.x, time, event, strata):
            faults[column.name] = "it is constant among the patients at risk of an event"
        elif not is_identifiable(
            np.hstack([each.x for each in [*coded, result]]), time, event, strata
        ):
            faults[column.name] = "it is collinear with the covariates before it"
        else:
            coded.append(result)
    return coded, faults


def _code(column: pl.Series, event: Flags, reference: str | None) -> Coded | str:
    """The covariate's columns, or the reason that it has none."""
    if design.is_constant(column):
        return "it is constant among the complete cases"
    terms = design.all_terms(column.to_frame())
    x = design.design_matrix(column.to_frame(), terms)
    if column.dtype.is_numeric():
        return Coded(terms, x)
    levels = design.levels(column)
    if eventless := [level for level, deaths in zip(levels, event @ x, strict=True) if not deaths]:
        reason = f"no complete case with {column.name} {' or '.join(eventless)} has an event"
        return _linear_stage(column, event, reason) or reason
    return _against_reference(column.name, levels, x, reference)


def _linear_stage(column: pl.Series, event: Flags, reason: str) -> Coded | None:
    """None for another covariate, or if a trend would be infinite too: every event at one end."""
    stage = design.design_matrix(column.to_frame(), _STAGES) @ np.arange(1.0, 5)
    if np.isnan(stage).any() or any(
        (stage[event] == end).all() for end in (min(stage), max(stage))
    ):
        return None
    note = f"stage enters as one linear term, with a hazard ratio per stage, because {reason}."
    return Coded([Term("stage", None)], stage[:, None], note=note)


def _against_reference(name: str, levels: list[str], x: Floats, wanted: str | None) -> Coded:
    keys, at, note = [level.casefold() for level in levels], 0, None
    if wanted is not None and wanted.casefold() in keys:
        at = keys.index(wanted.casefold())
    elif wanted is not None:
        note = f"The reference for {name} is {levels[0]}, because no complete case has {wanted}."
    terms = [Term(name, level) for level in levels if level != levels[at]]
    return Coded(terms, np.delete(x, at, axis=1), levels[at], note)


def _notes(left_out: dict[str, str], coded: list[Coded], is_complete: Flags) -> list[str]:
    notes = [f"{name} is left out, because {reason}." for name, reason in left_out.items()]
    notes += [each.note for each in coded if each.note]
    if incomplete := (~is_complete).sum():
        notes.append(
            f"Left out for a missing covariate: {incomplete} of {len(is_complete)} patients."
        )
    return notes
