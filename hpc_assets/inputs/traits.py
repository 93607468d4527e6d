"""Patients' molecular traits, such as MSI or BRAF status, each read as numbers or as levels."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs.covariates import (
    MOST_LEVELS,
    holds_dates,
    is_numeric,
    measurements,
    stray_words,
)
from hpc_assets.inputs.header import Columns
from hpc_assets.inputs.layout import Layout
from hpc_assets.inputs.patient_rows import patient_rows
from hpc_assets.inputs.spelling import listed, one_spelling, plain_name
from hpc_assets.inputs.table import Table, read_table
from hpc_assets.study.tables import TableSource

MAX_TRAITS = 200
SCHEMA = pl.Schema(
    {"patient_id": pl.String, "trait": pl.String, "number": pl.Float64, "level": pl.String}
)

_ID_TITLES = "patient sample sample_id"
_COLUMNS = Columns(
    required=("patient_id",),
    optional="(?!)",
    layouts=(Layout((_ID_TITLES,), {"patient_id": _ID_TITLES}),),
)
_ID_WORDS = ("id", "barcode", "uuid", "mrn")
_FEWEST_TO_JUDGE = 8
"""Among fewer values, it is no sign of an identifier that none repeats."""

_Values = Mapping[str, float] | Mapping[str, str]


@dataclass(frozen=True)
class Traits:
    values: pl.DataFrame
    """patient_id, trait, and its number or its level; known values only, sorted."""
    problems: list[Problem]


class _NoTraitError(Exception):
    """Its message can follow "because"."""


def read_traits(source: TableSource, patients: Collection[str]) -> Traits:
    """Every column beside the id, or else those that `columns` names."""
    chosen = _chosen(source)
    columns = replace(_COLUMNS, further=tuple(chosen), most_others=0 if chosen else MAX_TRAITS)
    whole = read_table(source, columns)
    owners, problems = patient_rows(whole, patients)
    table, ids = whole.only(owners), list(owners.values())
    names = chosen or {key: title for key, title in whole.titles.items() if key != "patient_id"}
    if not any(names.values()):
        raise StudyError(f"{source.path} has only ids. Add a titled column for each trait.")
    rows: list[tuple[object, ...]] = []
    for key, trait in names.items():
        if not ids or not (trait or any(table.column(key))):
            continue
        try:
            if not chosen:
                _refuse_by_title(trait)
            values = _values(table, key, ids, problems, is_chosen=bool(chosen))
        except _NoTraitError as reason:
            message = f"This column of {source.path.name} is left out, because {reason}."
            problems.append(Problem(trait or key, message))
            continue
        for patient, value in values.items():
            rows.append(
                (patient, trait, *((None, value) if isinstance(value, str) else (value, None)))
            )
    return Traits(pl.DataFrame(rows, SCHEMA, orient="row").sort("patient_id", "trait"), problems)


def _chosen(source: TableSource) -> dict[str, str]:
    """The user's names for traits, by their plain names."""
    names = [name for name in source.columns if plain_name(name) != "patient_id"]
    chosen = {plain_name(name): name for name in names}
    if len(chosen) < len(names) or "" in chosen:
        raise StudyError(
            f"`columns` for {source.path} has trait names that differ only in letter case or "
            f"punctuation, or have no letter: {listed(names)}. Rename them in study.yaml."
        )
    if len(chosen) > MAX_TRAITS:
        raise StudyError(
            f"`columns` for {source.path} names {len(chosen):,} traits, and the limit is "
            f"{MAX_TRAITS}. Choose fewer."
        )
    return chosen


def _refuse_by_title(title: str) -> None:
    if not title:
        raise _NoTraitError("it has no title. Give it one if it is a trait")
    if plain_name(title).rpartition("_")[2] in _ID_WORDS:
        raise _NoTraitError("its title marks an identifier. To use it, name it in `columns`")


def _values(
    table: Table, key: str, ids: Sequence[str], problems: list[Problem], is_chosen: bool
) -> _Values:
    texts = table.column(key)
    if not any(texts):
        raise _NoTraitError("it has no value for the cohort's patients. Fill in any that are known")
    if holds_dates(table, key):
        raise _NoTraitError("it holds dates, which may identify patients")
    if not is_numeric(texts):
        return table.by_id(ids, key, _levels(texts))
    numbers = measurements(table, key)
    known = sorted(number for number in numbers if number is not None)
    counting = [known[0] + step for step in range(len(known))]
    if not is_chosen and len(known) >= _FEWEST_TO_JUDGE and known == counting:
        raise _NoTraitError("it only numbers the rows. To use it, name it in `columns`")
    problems += stray_words(table, key, ids, numbers)
    # The median of a mutation that is coded 0 or 1 would hide how common it is.
    if set(known) <= {0, 1}:
        return table.by_id(ids, key, (None if n is None else str(int(n)) for n in numbers))
    return table.by_id(ids, key, numbers)


def _levels(texts: Sequence[str | None]) -> list[str | None]:
    levels = one_spelling(texts)
    known = [level for level in levels if level is not None]
    distinct = sorted(set(known))
    if len(distinct) > MOST_LEVELS or len(distinct) == len(known) >= _FEWEST_TO_JUDGE:
        raise _NoTraitError(
            f"it has {len(distinct):,} different texts in {len(known):,} rows, as an identifier "
            f"would: {listed(distinct, 3)}. For a trait, write bare numbers, or at most "
            f"{MOST_LEVELS} categories"
        )
    return levels
