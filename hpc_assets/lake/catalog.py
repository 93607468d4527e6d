"""`catalog.duckdb`: views over explicit file lists, built aside and renamed into place."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import polars as pl
from pydantic import BaseModel

from hpc_assets.bundled import SQL
from hpc_assets.lake.commit import Commit, Stored
from hpc_assets.lake.duck import connect, quote, select_files
from hpc_assets.lake.files import digest, write_atomically
from hpc_assets.lake.generation import next_generation
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.records import records
from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Step
from hpc_assets.lake.store import Lake, read_files, read_record

# So that DuckDB 1.x clients can open the file.
_STORAGE_VERSION = "v1.0.0"


class Published(BaseModel):
    root: str = ""
    tables: list[str] = []
    fingerprint: str = ""
    commits: dict[str, Commit] = {}


def published(lake: Lake) -> Published:
    return read_record(lake.root / "published.json", Published) or Published()


def is_served(lake: Lake, graph: Graph) -> bool:
    """False once the lake has moved, or this version has tables that its catalog lacks."""
    last = published(lake)
    return lake.catalog.exists() and (last.root, last.tables) == (str(lake.root), _names(graph))


def is_in_final(step: Step, table: Table) -> bool:
    return "fold" in step.partitioned_by or not {"fold", "resolution"}.isdisjoint(table.key)


def publish(lake: Lake, graph: Graph) -> None:
    with lake.lock("catalog"):
        last = published(lake)
        latest = filter(None, map(lake.head, graph.all_addresses()))
        heads = {str(commit.address): commit for commit in latest}
        served = next_generation(heads, last.commits)
        statements = list(_views(lake, graph, served, heads))
        frames = records(served, heads)
        fingerprint = digest(statements, [frame.rows() for frame in frames.values()])
        _lay_out(lake, _documents(served), _documents(last.commits))
        if fingerprint == last.fingerprint and lake.catalog.exists():
            return

        content = _database(lake.catalog.name, statements, frames)
        # A client's log of writes to the old file must not be replayed onto the new one.
        Path(f"{lake.catalog}.wal").unlink(missing_ok=True)
        write_atomically(lake.catalog, content)
        record = Published(
            root=str(lake.root), tables=_names(graph), fingerprint=fingerprint, commits=served
        )
        write_atomically(lake.root / "published.json", record.model_dump_json())


def _names(graph: Graph) -> list[str]:
    return sorted(table.name for table in graph.writer)


def _documents(commits: Mapping[str, Commit]) -> dict[str, str]:
    tables = (stored for commit in commits.values() for stored in commit.tables.values())
    return {name: file for stored in tables for name, file in stored.documents.items()}


def _lay_out(lake: Lake, documents: Mapping[str, str], before: Mapping[str, str]) -> None:
    """Copies under steady names, for links and bookmarks."""
    for name in before.keys() - documents.keys():
        (lake.root / name).unlink(missing_ok=True)
    for name, file in documents.items():
        is_due = before.get(name) != file or not (lake.root / name).exists()
        if is_due and (lake.root / file).exists():
            write_atomically(lake.root / name, (lake.root / file).read_bytes())


def _database(name: str, views: list[str], frames: Mapping[Table, pl.DataFrame]) -> bytes:
    statements = list(views)
    with tempfile.TemporaryDirectory() as folder:
        for table, frame in frames.items():
            frame.write_parquet(file := Path(folder, f"{table.name}.parquet"))
            statements.append(f"CREATE TABLE {table.name} AS {select_files(table, [file])}")
            statements += _comments("TABLE", table.name, table)
        with connect(
            path := Path(folder, name), storage_compatibility_version=_STORAGE_VERSION
        ) as db:
            db.execute(";\n".join(["BEGIN", *statements, "COMMIT"]))
        return path.read_bytes()


def _views(
    lake: Lake, graph: Graph, served: Mapping[str, Commit], heads: Mapping[str, Commit]
) -> Iterator[str]:
    def select(table: Table, commits: Mapping[str, Commit], fold: str | None = None) -> str:
        return select_files(table, lake.paths(_parts(table.name, commits, fold)))

    yield from ("CREATE SCHEMA final", "CREATE SCHEMA internal")
    resolution = _chosen_resolution(lake, served)
    custom = {path.stem: path for path in (SQL / "catalog").glob("*.sql")}
    # Custom views come last, since they may read any other table.
    for table, step in sorted(graph.writer.items(), key=lambda item: item[0].name in custom):
        query = select(table, served)
        if table.name in custom:
            yield f"CREATE VIEW internal.served_{table.name} AS {query}"
            yield f"CREATE VIEW internal.latest_{table.name} AS {select(table, heads)}"
            query = custom[table.name].read_text(encoding="utf-8")
        yield f"CREATE VIEW {table.name} AS\n{query}"
        yield from _comments("VIEW", table.name, table)
        if is_in_final(step, table):
            cut = f" WHERE resolution = {resolution}" if "resolution" in table.schema else ""
            yield f"CREATE VIEW final.{table.name} AS FROM ({select(table, served, 'all')}){cut}"
            yield from _comments("VIEW", f"final.{table.name}", table)


def _parts(name: str, commits: Mapping[str, Commit], fold: str | None = None) -> list[Stored]:
    return [
        commit.tables[name]
        for commit in commits.values()
        if name in commit.tables and (fold is None or commit.address.fold in (fold, None))
    ]


def _chosen_resolution(lake: Lake, served: Mapping[str, Commit]) -> str:
    """As a literal, which lets DuckDB skip the other resolutions' row groups."""
    paths = [path for path in lake.paths(_parts("chosen_model", served)) if path.exists()]
    return f"'{read_files(paths, 'resolution').item()!r}'::DOUBLE" if paths else "NULL"


def _comments(kind: str, name: str, table: Table) -> Iterator[str]:
    yield f"COMMENT ON {kind} {name} IS {quote(table.description)}"
    for column in table.columns:
        yield f'COMMENT ON COLUMN {name}."{column.name}" IS {quote(column.description)}'
