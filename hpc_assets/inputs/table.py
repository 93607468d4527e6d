"""The one reader for a user's table: our columns of it, as text, with their row numbers."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import TypeVar

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs import limits
from hpc_assets.inputs.delimited import Row
from hpc_assets.inputs.header import Columns, locate, locate_columns, mapped_titles
from hpc_assets.inputs.layout import Layout
from hpc_assets.inputs.rows import file_sha256, read_rows
from hpc_assets.inputs.spelling import folded, listed, plain_name, quoted
from hpc_assets.study.tables import TableSource

Value = TypeVar("Value")

MISSING = re.compile(
    r"""[-.?\u2013\u2014]* | '-- | \\n | <na> | n[./]?a\.? | nan | null | missing | unknown
    | not\ (available|applicable|reported|evaluated|known)
    | \[(not\ \w+|unknown|discrepancy)\]
    | \#(n/a|div/0!|value!|ref!|name\?|num!|null!|spill!|calc!)""",
    re.IGNORECASE | re.VERBOSE,
)
_INVISIBLE = re.compile("[\0\u200b\u200e\u200f\u2060\ufeff]")


@dataclass(frozen=True)
class Table:
    path: Path
    titles: dict[str, str]
    """The file's name for each of our columns that it has."""
    cells: dict[str, list[str | None]]
    """Text by our column name. A missing value is None."""
    row_numbers: list[int]
    problems: list[Problem]
    """What `where` removed, and what it did not find."""
    layout: Layout | None
    from_layout: frozenset[str]
    """Our columns that neither a mapping nor our own name gave."""

    def column(self, name: str) -> list[str | None]:
        return self.cells.get(name) or [None] * len(self.row_numbers)

    def rows(self, is_kept: Sequence[bool]) -> "Table":
        cells = {name: list(compress(column, is_kept)) for name, column in self.cells.items()}
        return replace(self, cells=cells, row_numbers=list(compress(self.row_numbers, is_kept)))

    def only(self, positions: Collection[int]) -> "Table":
        return self.rows([position in positions for position in range(len(self.row_numbers))])

    def place(self, name: str, index: int) -> str:
        return f"{self.path}, column '{self.titles[name]}', row {self.row_numbers[index]}"

    def error(self, name: str, index: int, message: str) -> StudyError:
        return StudyError(f"{self.place(name, index)}: {message}")

    def ids(self, name: str) -> list[str]:
        """A column that every row must fill."""
        values = self.column(name)
        if None in values:
            raise self.error(
                name, values.index(None), "the id is missing. Fill it in, or delete the row."
            )
        return [value for value in values if value is not None]

    def by_id(
        self, ids: Sequence[str], name: str, values: Iterable[Value | None]
    ) -> dict[str, Value]:
        """Each id's one value. Its rows may repeat the value or leave it out, but not differ."""
        first: dict[str, tuple[int, Value]] = {}
        for index, (key, value) in enumerate(zip(ids, values, strict=True)):
            if value is None:
                continue
            earlier, expected = first.setdefault(key, (index, value))
            if value != expected:
                raise self.error(
                    name,
                    index,
                    f"{quoted(key)} has {quoted(self.cells[name][index])} here but "
                    f"{quoted(self.cells[name][earlier])} in row {self.row_numbers[earlier]}. "
                    "Correct or delete one of the rows, or choose rows with `where`.",
                )
        return {key: value for key, (_, value) in first.items()}


def read_table(source: TableSource, columns: Columns, *, may_be_empty: bool = False) -> Table:
    """A file is parsed once for as long as its bytes and its options stay the same."""
    sha256 = file_sha256(source.path, limits.MAX_BYTES)
    table = _parsed(_Version(source, source.model_dump_json(), sha256), columns)
    if not table.row_numbers and not may_be_empty:
        raise StudyError(f"{source.path} has a header but no rows. Check that it is complete.")
    return table


@dataclass(frozen=True)
class _Version:
    source: TableSource = field(compare=False)
    options: str
    sha256: str


@lru_cache(maxsize=32)
def _parsed(version: _Version, columns: Columns) -> Table:
    source = version.source
    header, rows = read_rows(source, columns)
    layout = columns.layout_of(header)
    published = layout.titles_in(header) if layout else {}
    positions = locate_columns(source, columns, header, published)
    conditions = conditions_of(source, header, positions)
    needed = {*positions.values(), *(condition.position for condition in conditions)}
    kept, problems = apply_conditions(source.path, conditions, _filled_rows(header, rows, needed))
    kept = {
        number: row
        for number, row in kept.items()
        if not all(MISSING.fullmatch(row[position]) for position in positions.values())
    }
    return Table(
        path=source.path,
        titles={name: " ".join(header[position].split()) for name, position in positions.items()},
        cells={
            name: _values(
                [row[position] for row in kept.values()],
                may_be_levels=name in (*columns.further, "arm") or name not in columns,
            )
            for name, position in positions.items()
        },
        row_numbers=list(kept),
        problems=problems,
        layout=layout,
        from_layout=frozenset(published) - {*mapped_titles(source), *map(plain_name, header)},
    )


_Rows = dict[int, dict[int, str]]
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


def _filled_rows(header: list[str], rows: Iterable[Row], needed: set[int]) -> _Rows:
    """Leaves out empty rows, and the header where joined files repeat it."""
    titles = {position: trimmed(header[position]) for position in needed}
    picked = ((number, {p: trimmed(cells[p]) for p in needed}) for number, cells in rows)
    return {number: row for number, row in picked if any(row.values()) and row != titles}


def apply_conditions(
    path: Path, conditions: list[_Condition], rows: _Rows
) -> tuple[_Rows, list[Problem]]:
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


def trimmed(cell: str) -> str:
    text = _INVISIBLE.sub("", cell).strip()
    # Exports write ="007" to stop Excel from dropping the zeros.
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text


def is_missing(text: str) -> bool:
    return MISSING.fullmatch(text) is not None or text.lower() == "none"


def _values(texts: list[str], may_be_levels: bool) -> list[str | None]:
    # "None" is how Python prints a missing value, but also a likely name for an untreated arm.
    # Beside "+", a dash is a negative result.
    levels = {"none", *("-\u2013" if "+" in texts else "")} if may_be_levels else set()
    missing = {text for text in set(texts) if is_missing(text) and text.lower() not in levels}
    return [None if text in missing else text for text in texts]
