"""`hpc export TABLE`: the rows of a table or a query as CSV, TSV, Parquet or Excel."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import duckdb

from hpc_assets.errors import StudyError
from hpc_assets.export.delimited import Rows, write_delimited
from hpc_assets.export.destination import atomic_path, megabytes, require_suffix
from hpc_assets.export.workbook import refuse_oversized, write_workbook
from hpc_assets.lake.duck import quote
from hpc_assets.progress import progress

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_ROWS_IN_A_GROUP = 2**15


class Query(NamedTuple):
    db: duckdb.DuckDBPyConnection
    name: str
    text: str
    parameters: Mapping[str, str]

    def relation(self) -> duckdb.DuckDBPyRelation:
        return self.db.sql(self.text, params=self.parameters)

    def rows(self, total: int, label: str) -> Rows:
        # A relation's own `iter_rows` would hold the whole result in memory.
        result = self.db.execute(self.text, self.parameters)
        batches = iter(lambda: result.fetchmany(2048), [])
        yield from progress(chain.from_iterable(batches), total, label)

    def of_cohort(self, cohort: str) -> "Query":
        if "cohort" not in self.relation().columns:
            raise StudyError(f"{self.name} has no column `cohort`. Take --cohort away.")
        # A literal, since a query with PIVOT takes no parameters.
        return self._replace(text=f"FROM ({self.text}\n) WHERE cohort = {quote(cohort)}")


def export_rows(query: Query, out: Path) -> None:
    suffix = require_suffix(out, *_DELIMITERS, ".parquet", ".xlsx")
    # Each file is read once, and DuckDB would keep them all.
    query.db.execute("SET enable_external_file_cache = false")
    names, n_rows = query.relation().columns, len(query.relation())
    if suffix == ".xlsx":
        refuse_oversized(names, n_rows, query.rows(n_rows, "Checking rows"))
    with atomic_path(out) as path:
        if suffix == ".parquet":
            _write_parquet(query, path)
        elif suffix == ".xlsx":
            write_workbook(path, query.name, names, query.rows(n_rows, "Writing rows"))
        else:
            # Without the byte-order mark, Excel garbles accents.
            with path.open("w", encoding="utf-8-sig", newline="") as file:
                rows = query.rows(n_rows, "Writing rows")
                write_delimited(file, names, rows, _DELIMITERS[suffix])
    print(f"Wrote {n_rows:,} rows of {query.name} to {out} ({megabytes(out)}).")


def _write_parquet(query: Query, path: Path) -> None:
    # Several threads would pile rows up, to keep them in order.
    query.db.execute("SET threads = 1; SET enable_progress_bar = true")
    try:
        query.relation().write_parquet(
            str(path), row_group_size=_ROWS_IN_A_GROUP, use_tmp_file=False
        )
    except duckdb.IOException as error:
        # Otherwise it is a file of the lake that failed.
        if path.name in str(error):
            raise OSError(str(error)) from error
        raise
