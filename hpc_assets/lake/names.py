"""The files that commits name, in their manifests or in their rows."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from hpc_assets.errors import StudyError
from hpc_assets.lake.commit import Commit, Stored
from hpc_assets.lake.packs import PARTS, Pack
from hpc_assets.lake.store import read_files

NAMING_COLUMNS = ("pack", "outline")


def is_per_slide(stored: Stored) -> bool:
    return "" not in stored.files


def columns_of(file: Path, wanted: tuple[str, ...]) -> pl.DataFrame:
    """Those that it has. Tables of other versions are in no graph, so the file itself is asked."""
    return read_files([file], pl.selectors.by_name(*wanted, require_all=False))


def pack_files(key: str) -> list[str]:
    pack = Pack(Path(), key)
    return [pack.path(suffix).as_posix() for suffix in PARTS]


@dataclass
class Names:
    root: Path
    files: set[str] = field(default_factory=set)
    """Relative to the lake."""
    laid_out: set[str] = field(default_factory=set)
    """The steady names of its documents' copies."""
    slides: set[tuple[str, str]] = field(default_factory=set)
    """Cohort and slide id."""
    contents: set[str] = field(default_factory=set)

    def add(self, commit: Commit, must_be_whole: bool = False) -> None:
        for stored in commit.tables.values():
            if (rows := stored.files.get("")) and rows not in self.files:
                if os.path.exists(self.root / rows):
                    self._add_rows(self.root / rows)
                elif must_be_whole:
                    raise StudyError(
                        f"{self.root / rows} of {commit.address} is gone, so the files that its "
                        "rows name cannot be told from unused ones. `hpc run` restores it."
                    )
            self.files.update(stored.files.values(), stored.documents.values(), stored.named)
            self.files.update(filter(None, [stored.model]))
            self.laid_out.update(stored.documents)

    def _add_rows(self, file: Path) -> None:
        rows = columns_of(file, (*NAMING_COLUMNS, "cohort", "slide_id", "sha256"))

        def values(name: str) -> list[str]:
            return rows[name].drop_nulls().unique().to_list() if name in rows else []

        self.files.update(values("outline"), *map(pack_files, values("pack")))
        if {"cohort", "slide_id", "sha256"} <= set(rows.columns):
            self.slides.update(rows["cohort", "slide_id"].rows())
            self.contents.update(values("sha256"))
