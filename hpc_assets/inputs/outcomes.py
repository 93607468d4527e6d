"""Time-to-event outcomes, from the pairs of time and event columns in a clinical table."""

from collections.abc import Collection, Mapping, Sequence

import polars as pl

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs.header import mapped_titles
from hpc_assets.inputs.numbers import read_numbers
from hpc_assets.inputs.spelling import listed, quoted
from hpc_assets.inputs.table import Table
from hpc_assets.inputs.vocabulary import event_of
from hpc_assets.study.tables import TableSource

OUTCOME_COLUMNS = r"\w+_(?:event|days|months|years|time)"
DAYS_PER = {"days": 1.0, "months": 365.25 / 12, "years": 365.25}
MAX_YEARS = 125
SCHEMA = pl.Schema(
    {"patient_id": pl.String, "endpoint": pl.String, "time_days": pl.Float64, "event": pl.Boolean}
)
_HOW_TO_PAIR = (
    "An outcome needs `<endpoint>_event` and `<endpoint>_days`, `_months` or `_years`. Rename the "
    "columns, or map them in study.yaml, as in `columns: {os_event: Died, os_months: Follow-up}`. "
    "For dates, map `start_date`, `death_date` and `last_follow_up_date`."
)
FollowUp = tuple[float, bool] | str
"""Days and event, or why the patient has no outcome."""


def read_outcomes(
    source: TableSource,
    table: Table,
    ids: Sequence[str],
    covariates: Collection[str],
    dated: Mapping[str, Mapping[str, FollowUp]],
) -> tuple[pl.DataFrame, list[Problem]]:
    """`dated` holds the endpoints that dates gave, by patient."""
    columns = time_columns(source, table)
    # A portal's other columns, such as years of smoking, were never meant as outcomes.
    not_outcomes = set(table.cells if table.layout else ()).difference(mapped_titles(source))
    others = {*not_outcomes, *covariates, *(f"{endpoint}_event" for endpoint in dated)}
    problems = _unused_columns(table, columns, others, has_dates=bool(dated))
    timed = {endpoint: _timed(source, table, ids, name) for endpoint, name in columns.items()}
    rows = []
    for endpoint, patients in {**timed, **dated}.items():
        for patient, outcome in sorted(patients.items()):
            if isinstance(outcome, str):
                message = (
                    f"The {endpoint} outcome is left out: {outcome}. Correct it in {table.path}."
                )
                problems.append(Problem(patient, message))
            else:
                rows.append((patient, endpoint, *outcome))
        if blank := sorted(set(ids) - patients.keys()):
            message = (
                f"No {endpoint} time or event for {listed(blank)}. Add them if they are known."
            )
            problems.append(Problem(str(table.path), message))
    return pl.DataFrame(rows, SCHEMA, orient="row").sort("patient_id", "endpoint"), problems


def _timed(source: TableSource, table: Table, ids: Sequence[str], name: str) -> dict[str, FollowUp]:
    event_column = f"{name.rpartition('_')[0]}_event"
    days = table.by_id(ids, name, _days(source, table, name))
    events = table.by_id(ids, event_column, read_events(table, event_column))
    return {p: _follow_up(days.get(p), events.get(p)) for p in days.keys() | events.keys()}


def outcome_titles(source: TableSource, table: Table) -> set[str]:
    """The file's names for every endpoint's event and times."""
    endpoints = time_columns(source, table)
    names = (f"{e}_{suffix}" for e in endpoints for suffix in (*DAYS_PER, "time", "event"))
    return {table.titles[name] for name in names if name in table.titles}


def time_columns(source: TableSource, table: Table) -> dict[str, str]:
    """Each endpoint's time column: a mapped one if there is one, else that of the finest unit."""
    mapped = mapped_titles(source)
    chosen = {}
    for event_column in sorted(name for name in table.cells if name.endswith("_event")):
        endpoint = event_column.removesuffix("_event")
        names = (f"{endpoint}_{suffix}" for suffix in (*DAYS_PER, "time"))
        if present := [name for name in names if name in table.cells]:
            chosen[endpoint] = min(present, key=lambda n: (n not in mapped, n in table.from_layout))
    units = {name.rpartition("_")[2] for name in chosen.values()}
    if source.time_unit and units and not units & {"time", source.time_unit}:
        raise StudyError(
            f"{table.path}: `time_unit` is {source.time_unit}, but the times are read as "
            f"{listed(chosen.values())}. Remove `time_unit`, or map them to `<endpoint>_time`."
        )
    return chosen


def _unused_columns(
    table: Table, times: dict[str, str], others: set[str], has_dates: bool
) -> list[Problem]:
    used = {*others, *times.values(), *(f"{endpoint}_event" for endpoint in times)}
    suffixes = tuple(f"_{suffix}" for suffix in (*DAYS_PER, "time", "event"))
    unused = [name for name in table.cells if name.endswith(suffixes) and name not in used]
    if times or has_dates:
        return [Problem(table.titles[name], _why_unused(table, name, times)) for name in unused]
    if unused:
        raise StudyError(
            f"{table.path} has no whole outcome, only "
            f"{listed([table.titles[name] for name in unused])}. {_HOW_TO_PAIR}"
        )
    return [Problem(str(table.path), f"The table has no outcomes. {_HOW_TO_PAIR}")]


def _why_unused(table: Table, name: str, times: dict[str, str]) -> str:
    endpoint, _, suffix = name.rpartition("_")
    opening = f"This column of {table.path} is not used, because"
    if endpoint in times:
        rival = table.titles[times[endpoint]]
        return f"{opening} '{rival}' gives the time. To prefer it, map it under `columns`."
    partner = "time" if suffix == "event" else "event"
    return f"{opening} it has no {partner} column. {_HOW_TO_PAIR}"


def _days(source: TableSource, table: Table, name: str) -> list[float | None]:
    suffix = name.rpartition("_")[2]
    stated = source.time_unit or (table.layout.time_unit if table.layout else None)
    unit = stated if suffix == "time" else suffix
    if unit is None:
        raise table.error(
            name, 0, "the unit is unknown. Set `time_unit` to days, months or years in study.yaml."
        )
    times = read_numbers(table, name, may_reach_thousands=unit == "days")
    for index, (text, time) in enumerate(zip(table.column(name), times, strict=True)):
        if text is not None and time is None:
            advice = f"Write the {unit} of follow-up as a bare number, or leave the cell empty."
            raise table.error(name, index, f"{quoted(text)} is not a number. {advice}")
        if time is not None and time * DAYS_PER[unit] > MAX_YEARS * DAYS_PER["years"]:
            advice = "Check the column's unit; if this is a code for missing, empty the cell."
            raise table.error(name, index, f"{text} {unit} is longer than a life. {advice}")
    return [None if time is None else time * DAYS_PER[unit] for time in times]


def read_events(table: Table, name: str) -> list[bool | None]:
    texts = table.column(name)
    events = {text: event_of(text) for text in dict.fromkeys(texts) if text is not None}
    for text, event in events.items():
        if event is None:
            hint = " Coding by 1 and 2 is not read, as either may be the event." * ("2" in text)
            raise table.error(
                name,
                texts.index(text),
                f"{quoted(text)} is not a known event value.{hint} "
                "Write 1 for an event and 0 for censoring.",
            )
    return [None if text is None else events[text] for text in texts]


def _follow_up(days: float | None, event: bool | None) -> FollowUp:
    if days is None:
        return "its time is missing"
    if event is None:
        return "its event is missing"
    return "its time is negative" if days < 0 else (days, event)
