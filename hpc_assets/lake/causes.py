"""Why a partition's latest commit will not do."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import polars as pl

from hpc_assets.lake.commit import Commit, Stored
from hpc_assets.lake.schema import Table
from hpc_assets.lake.store import Lake
from hpc_assets.study.pinned import flattened


class Cause(NamedTuple):
    kind: Literal[
        "never", "version", "setting", "rows", "notes", "gone", "retry", "source", "unsure", "error"
    ]
    """`source` is a partition that has changed or will, and `unsure` one that may."""
    subject: str = ""
    before: Any = None
    after: Any = None


@dataclass(frozen=True)
class RowChanges:
    new: int
    changed: int
    removed: int

    @classmethod
    def between(cls, table: Table, before: pl.DataFrame, after: pl.DataFrame) -> "RowChanges":
        def lacking(rows: pl.DataFrame, other: pl.DataFrame, on: Any) -> int:
            return rows.join(other, on=on, how="anti", nulls_equal=True).height

        new = lacking(after, before, table.key)
        changed = lacking(after, before, after.columns) - new
        return cls(new, changed, lacking(before, after, table.key))

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {kind}" for kind, count in vars(self).items() if count)


def row_changes(lake: Lake, table: Table, before: Stored, after: Stored) -> RowChanges:
    if before.key == after.key:
        return RowChanges(0, 0, 0)
    return RowChanges.between(table, lake.read(table, [before]), lake.read(table, [after]))


@dataclass(frozen=True)
class Recipe:
    """What a partition's key will be made of, as far as that is known before the run."""

    version: int
    settings: dict[str, Any]
    reads: Mapping[str, Mapping[str, str]]
    unsure: tuple[str, ...]
    """Partitions that it reads, and whose results are not known yet."""

    def departures_from(self, commit: Commit | None) -> Iterator[Cause]:
        """If there are none, the commit's key may be the run's."""
        if commit is None:
            yield Cause("never")
            return
        if commit.version != self.version:
            yield Cause("version", "", commit.version, self.version)
        before, after = flattened(commit.settings), flattened(self.settings)
        # Another version may have other settings, which is no change that the user made.
        for name in (
            before | after if commit.version == self.version else filter(after.__contains__, before)
        ):
            if before.get(name) != after.get(name):
                yield Cause("setting", name, before.get(name), after.get(name))
        for source in {**self.reads, **dict.fromkeys(self.unsure), **commit.reads}:
            if source not in commit.reads or (
                source not in self.unsure and commit.reads[source] != self.reads.get(source)
            ):
                yield Cause("source", source)
