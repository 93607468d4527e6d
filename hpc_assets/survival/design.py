"""From a frame of numeric and categorical covariates to the columns of a model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.survival.cox import standardise


class Term(NamedTuple):
    covariate: str
    level: str | None
    """None for a numeric covariate."""


def usable_covariates(
    frame: pl.DataFrame, most_levels: int = 20
) -> tuple[list[str], dict[str, str]]:
    """The columns to use, and for each of the others a clause that can follow "because"."""
    reasons = {
        column.name: reason
        for column in frame.iter_columns()
        if (reason := _why_unusable(column, most_levels))
    }
    return [name for name in frame.columns if name not in reasons], reasons


def all_terms(frame: pl.DataFrame) -> list[Term]:
    """One term for a numeric column, and one for every level: a ridge needs no reference."""
    terms: list[Term] = []
    for column in frame.iter_columns():
        if column.dtype.is_numeric():
            terms.append(Term(column.name, None))
        else:
            terms.extend(Term(column.name, level) for level in levels(column))
    return terms


def design_matrix(frame: pl.DataFrame, terms: Sequence[Term]) -> NDArray[np.float64]:
    """Patients by terms. A value that the terms cannot express is NaN in all of its covariate's.

    That is a missing value, a column that is absent or of the other kind, or an unknown level.
    """
    matrix = np.full((frame.height, len(terms)), np.nan)
    for name in {term.covariate for term in terms}.intersection(frame.columns):
        own = {at: term.level for at, term in enumerate(terms) if term.covariate == name}
        named = [level for level in own.values() if level is not None]
        column = frame[name]
        if named and not column.dtype.is_numeric():
            matrix[:, list(own)] = _indicators(column, named)
        elif not named and column.dtype.is_numeric():
            matrix[:, list(own)] = _numbers(column)[:, None]
    return matrix


def levels(column: pl.Series) -> list[str]:
    """In sort order. Spellings that differ only in letter case are one level, under the first."""
    spellings = sorted(column.drop_nulls().cast(pl.String).unique(), reverse=True)
    by_key = {spelling.casefold(): spelling for spelling in spellings}
    return [by_key[key] for key in sorted(by_key)]


def is_known(column: pl.Series) -> NDArray[np.bool_]:
    if column.dtype.is_numeric():
        return ~np.isnan(_numbers(column))
    return column.is_not_null().to_numpy()


def is_constant(column: pl.Series) -> bool:
    """Among its known values."""
    if column.dtype.is_numeric():
        return not standardise(_numbers(column)[is_known(column), None]).is_varying[0]
    return len(levels(column)) < 2


def _why_unusable(column: pl.Series, most_levels: int) -> str | None:
    known = int(is_known(column).sum())
    if 2 * known < len(column):
        return f"it is known for only {known} of {len(column)} patients, which is under half"
    if is_constant(column):
        return "it is constant"
    if not column.dtype.is_numeric() and (count := len(levels(column))) > most_levels:
        return f"it has {count} levels, more than {most_levels}, so it is probably an identifier"
    return None


def _numbers(column: pl.Series) -> NDArray[np.float64]:
    values = column.cast(pl.Float64).to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def _indicators(column: pl.Series, named: list[str]) -> NDArray[np.float64]:
    places = {level.casefold(): at for at, level in enumerate(named)}
    texts = column.cast(pl.String).to_list()
    codes = np.array([-1 if text is None else places.get(text.casefold(), -1) for text in texts])
    return np.where(codes[:, None] < 0, np.nan, codes[:, None] == np.arange(len(named)))
