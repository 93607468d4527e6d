"""Choosing a table's rows by the `where` of study.yaml."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs.header import locate
from hpc_assets.inputs.spelling import folded, listed, plain_name
from hpc_assets.study.tables import TableSource

Rows = dict[int, dict[int, str]]
"""Cells by row number and column position."""


@dataclass(frozen=True)
class _Condition:
    title: str
    position: int
    values: tuple[str, ...]

    @classmethod
    def of(
        cls,
        source: TableSource,
        header: list[str],
        positions: Mapping[str, int],
        title: str,
        values: str | tuple[str, ...],
    ) -> "_Condition":
        """`title` is the file's name for a column or, failing that, ours."""
        name = plain_name(title)
        is_only_ours = name in positions and name not in map(plain_name, header)
        position = positions[name] if is_only_ours else locate(source, header, title)
        return cls(title, position, (values,) if isinstance(values, str) else values)


def conditions_of(
    source: TableSource, header: list[str], positions: Mapping[str, int]
) -> list[_Condition]:
    return [
        _Condition.of(source, header, positions, title, values)
        for title, values in source.where.items()
    ]


def apply_conditions(
    path: Path, conditions: list[_Condition], rows: Rows
) -> tuple[Rows, list[Problem]]:
    problems, total = [], len(rows)
    for condition in conditions if rows else []:
        found = {row[condition.position] for row in rows.values()}
        wanted = set(map(folded, condition.values))
        matching = {value for value in found if folded(value) in wanted}
        present = set(map(folded, matching))
        if absent := [value for value in condition.values if folded(value) not in present]:
            message = (
                f"`where` asks for {listed(absent)} in column '{condition.title}', but the rows "
                f"have {listed(sorted(found), most=40)}. Correct `where` in study.yaml."
            )
            if not matching:
                raise StudyError(f"{path}: {message}")
            problems.append(Problem(str(path), message))
        rows = {number: row for number, row in rows.items() if row[condition.position] in matching}
    if len(rows) < total:
        message = f"`where` kept {len(rows):,} of {total:,} rows, and the others are not read."
        problems.append(Problem(str(path), message))
    return rows, problems
