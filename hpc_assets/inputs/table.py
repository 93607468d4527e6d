"""The one reader for a user's table: our columns of it, as text, with their row numbers."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import TypeVar

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs import limits
from hpc_assets.inputs.delimited import Row
from hpc_assets.inputs.header import Columns, locate_columns, mapped_titles
from hpc_assets.inputs.layout import Layout
from hpc_assets.inputs.notes import is_remark
from hpc_assets.inputs.rows import file_sha256, read_rows
from hpc_assets.inputs.spelling import plain_name, quoted
from hpc_assets.inputs.where import Rows, apply_conditions, conditions_of
from hpc_assets.study.tables import TableSource

Value = TypeVar("Value")

MISSING = re.compile(
    r"""[-.?\u2013\u2014]* | '-- | \\n | <na> | n[./]?a\.? | nan | null | missing | unknown
    | not\ (available|applicable|reported|evaluated|known)
    | \[(not\ \w+|unknown|discrepancy)\]
    | \#(n/a|div/0!|value!|ref!|name\?|num!|null!|spill!|calc!)""",
    re.IGNORECASE | re.VERBOSE,
)
_UNKNOWN = re.compile(r"\?+|\[?unknown\]?|missing|not known", re.IGNORECASE)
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
    """The rows that were left out, and what `where` did not find."""
    layout: Layout | None
    from_layout: frozenset[str]
    """Our columns that neither a mapping nor our own name gave."""
    unknown: frozenset[tuple[str, int]] = frozenset()
    """Title and row of the missing values that say so. They are more than an empty cell."""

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
    ids = [positions[name] for name in columns.required[:1]]
    verbatim = {positions[name] for name in columns.verbatim if name in positions}
    filled, remarks = _filled_rows(header, rows, needed, ids, verbatim)
    kept, problems = apply_conditions(source.path, conditions, filled)
    if remarks:
        shown = ", ".join(map(str, remarks[:20])) + " and more" * (len(remarks) > 20)
        message = f"Left out as totals or notes: row {shown}. Check that none is a patient."
        problems.append(Problem(str(source.path), message))
    kept = {
        number: row
        for number, row in kept.items()
        if not all(MISSING.fullmatch(row[position]) for position in positions.values())
    }
    titles = {name: " ".join(header[position].split()) for name, position in positions.items()}
    return Table(
        path=source.path,
        titles=titles,
        cells={
            name: [row[position] or None for row in kept.values()]
            if position in verbatim
            else _values(
                [row[position] for row in kept.values()],
                may_be_levels=name in (*columns.further, "arm") or name not in columns,
            )
            for name, position in positions.items()
        },
        row_numbers=list(kept),
        problems=problems,
        layout=layout,
        from_layout=frozenset(published) - {*mapped_titles(source), *map(plain_name, header)},
        unknown=frozenset(
            (titles[name], number)
            for name, position in positions.items()
            for number, row in kept.items()
            if _UNKNOWN.fullmatch(row[position])
        ),
    )


def _filled_rows(
    header: list[str], rows: Iterable[Row], needed: set[int], ids: list[int], verbatim: set[int]
) -> tuple[Rows, list[int]]:
    """Leaves out empty rows and repeats of the header, and lists the totals and notes."""
    titles = {position: trimmed(header[position]) for position in needed}
    filled, remarks = {}, []
    for number, cells in rows:
        row = {at: cells[at].strip() if at in verbatim else trimmed(cells[at]) for at in needed}
        if not any(row.values()) or row == titles:
            continue
        if is_remark(cells) and all(_is_first_or_empty(cells, position) for position in ids):
            remarks.append(number)
        else:
            filled[number] = row
    return filled, remarks


def _is_first_or_empty(cells: list[str], position: int) -> bool:
    """A row with `total` as its kind of surgery, and then an id, is a patient's."""
    return not cells[position].strip() or not "".join(cells[:position]).strip()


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
