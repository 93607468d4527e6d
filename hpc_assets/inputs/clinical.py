"""A cohort's clinical table: its patients and their outcomes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs.covariates import read_covariates
from hpc_assets.inputs.date_columns import (
    DATE_COLUMNS,
    is_meant_as_outcome,
    maps_dates,
    with_date_names,
)
from hpc_assets.inputs.dated_outcomes import Dated, read_dated
from hpc_assets.inputs.gdc import with_gdc_columns_combined
from hpc_assets.inputs.header import Columns
from hpc_assets.inputs.numbers import read_numbers
from hpc_assets.inputs.outcomes import (
    DAYS_PER,
    MAX_YEARS,
    OUTCOME_COLUMNS,
    outcome_titles,
    read_outcomes,
    time_columns,
)
from hpc_assets.inputs.portals import LAYOUTS, cut_to_cancer_types
from hpc_assets.inputs.spelling import folded, listed, one_spelling, plain_name, quoted
from hpc_assets.inputs.table import Table, read_table
from hpc_assets.inputs.vocabulary import sex_of, stage_of
from hpc_assets.study.tables import TableSource


def _is_in_our_names(names: set[str]) -> bool:
    """A table with a patient and a whole outcome is no portal's, whatever else it has."""
    endpoints = (name.removesuffix("_event") for name in names if name.endswith("_event"))
    times = (f"{endpoint}_{unit}" for endpoint in endpoints for unit in (*DAYS_PER, "time"))
    return "patient_id" in names and not names.isdisjoint(times)


COLUMNS = Columns(
    required=("patient_id",),
    optional=f"age|sex|stage|arm|site|{OUTCOME_COLUMNS}",
    layouts=LAYOUTS,
    is_own=_is_in_our_names,
)
_EXPECTED = {
    "age": f"an age in years from 0 to {MAX_YEARS}",
    "sex": "female or male",
    "stage": "a stage from I to IV",
}


@dataclass(frozen=True)
class Clinical:
    patients: pl.DataFrame
    """patient_id, age, sex, stage, arm, site; sorted by patient."""
    outcomes: pl.DataFrame
    """patient_id, endpoint, time_days, event; sorted by patient and endpoint."""
    problems: list[Problem]
    covariates: pl.DataFrame
    """patient_id, covariate, number, level; one row for each known value, sorted."""
    covariate_problems: list[Problem]


def read_clinical(
    source: TableSource,
    covariates: Sequence[str] = (),
    slide_patients: Callable[[], Collection[str]] | None = None,
) -> Clinical:
    """`slide_patients` is asked only when a table of several cancer types has no `where`."""
    further = tuple(map(plain_name, covariates))
    table, reads_dates = _read(source, replace(COLUMNS, further=further))
    if slide_patients and not source.where:
        table = cut_to_cancer_types(table, slide_patients)
    table = with_gdc_columns_combined(table)
    ids = table.ids("patient_id")
    table, dated = _with_dates(source, table, ids) if reads_dates else (table, Dated())
    titles = outcome_titles(source, table) | dated.titles
    further_values = read_covariates(table, ids, covariates, titles)
    outcomes, outcome_problems = read_outcomes(source, table, ids, further, dated.follow_up)
    values: dict[str, Sequence[object]] = {
        "age": dated.ages or _ages(table),
        "sex": _translated(table, "sex", sex_of),
        "stage": _translated(table, "stage", stage_of),
        "arm": one_spelling(table.column("arm")),
        "site": one_spelling(table.column("site")),
    }
    problems = [
        *table.problems,
        *_alike_ids(table, ids),
        *_unrecognised(table, ids, values),
        *dated.problems,
        *outcome_problems,
    ]
    return Clinical(_patients(table, ids, values), outcomes, problems, *further_values)


def _read(source: TableSource, columns: Columns) -> tuple[Table, bool]:
    """Dates are left alone in a table that has an outcome without them, unless one is mapped."""
    with_dates = replace(columns, optional=f"{columns.optional}|{DATE_COLUMNS}")
    if not maps_dates(source):
        # The mapping may hold a name that only a table of dates has.
        has_flag = any(plain_name(name) not in columns for name in source.columns)
        table = read_table(source, with_dates if has_flag else columns)
        if time_columns(source, table):
            return table, False
    return read_table(source, with_dates), True


def _with_dates(source: TableSource, table: Table, ids: list[str]) -> tuple[Table, Dated]:
    try:
        named = with_date_names(source, table)
        return named, read_dated(source, named, ids, time_columns(source, named))
    except StudyError as error:
        if is_meant_as_outcome(source, table):
            raise
        return table, Dated(problems=[Problem(str(table.path), f"Its dates are not used. {error}")])


def _ages(table: Table) -> list[float | None]:
    ages = read_numbers(table, "age", may_reach_thousands=False)
    return [age if age is not None and 0 <= age <= MAX_YEARS else None for age in ages]


def _translated(table: Table, name: str, meaning: Callable[[str], str | None]) -> list[str | None]:
    return [None if text is None else meaning(text) for text in table.column(name)]


def _patients(table: Table, ids: list[str], values: Mapping[str, Sequence[object]]) -> pl.DataFrame:
    patients = sorted(set(ids))
    columns = [pl.Series("patient_id", patients, pl.String)]
    for name, column in values.items():
        known = table.by_id(ids, name, column)
        dtype = pl.Float64 if name == "age" else pl.String
        columns.append(pl.Series(name, [known.get(patient) for patient in patients], dtype))
    return pl.DataFrame(columns)


def _alike_ids(table: Table, ids: list[str]) -> list[Problem]:
    spellings = defaultdict(list)
    for patient in sorted(set(ids)):
        spellings[folded(patient)].append(patient)
    return [
        Problem(
            alike[0],
            f"{table.path} has {listed(alike)}, which are read as different patients. "
            "If they are one, spell them alike.",
        )
        for alike in spellings.values()
        if len(alike) > 1
    ]


def _unrecognised(
    table: Table, ids: list[str], values: Mapping[str, Sequence[object]]
) -> list[Problem]:
    problems: dict[tuple[str, str], Problem] = {}
    for name, expected in _EXPECTED.items():
        for index, (text, value) in enumerate(zip(table.column(name), values[name], strict=True)):
            if text is not None and value is None:
                message = (
                    f"{table.place(name, index)}: {quoted(text)} is not {expected}, so it is "
                    "read as missing. Correct or empty the cell."
                )
                problems.setdefault((ids[index], name), Problem(ids[index], message))
    return list(problems.values())
