"""`catalog.duckdb`: views over explicit file lists, built aside and renamed into place."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import polars as pl
from pydantic import BaseModel

from hpc_assets.bundled import SQL
from hpc_assets.lake.commit import Commit, Stored
from hpc_assets.lake.duck import connect, quote, select_files
from hpc_assets.lake.files import digest, write_atomically
from hpc_assets.lake.generation import next_generation
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.records import RELEASES, records, release_records
from hpc_assets.lake.releases import RELEASE, all_releases, record_release
from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Step
from hpc_assets.lake.store import Lake, read_files, read_manifest

_WRITING = {
    # So that DuckDB 1.x clients can open the file.
    "storage_compatibility_version": "v1.0.0",
    # Planning the many small statements, and handing each to a thread, costs more than they do.
    "enable_optimizer": "false",
    "threads": "1",
}


class Published(BaseModel):
    root: str = ""
    tables: list[str] = []
    fingerprint: str = ""
    release: str | None = None
    commits: dict[str, Commit] = {}


class Generation(BaseModel):
    """A catalog that was published, and that an analyst may still have open."""

    published_at: datetime
    manifests: list[str]
    """Of the commits whose files it names. Paths are relative to the lake."""


def published(lake: Lake) -> Published:
    return read_manifest(lake.root / "published.json", Published) or Published()


def ensure_served(lake: Lake, graph: Graph) -> None:
    """Publishes if the lake has moved, or its catalog is an earlier version's or was cut short."""
    last = published(lake)
    is_ours = (last.root, last.tables) == (str(lake.root), _names(graph))
    if not (is_ours and _is_in_place(lake, last.fingerprint)) and lake.has_commits():
        publish(lake, graph)


@contextmanager
def reading(lake: Lake) -> Iterator[duckdb.DuckDBPyConnection]:
    """Through a copy, since a client that has the catalog open for writing shuts readers out."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(lake.catalog, Path(folder, lake.catalog.name))
        with connect(copy, read_only=True) as db:
            yield db


def is_in_final(step: Step, table: Table) -> bool:
    return "fold" in step.partitioned_by or not {"fold", "resolution"}.isdisjoint(table.key)


def publish(lake: Lake, graph: Graph) -> None:
    with lake.in_use(), lake.lock("catalog"):
        last = published(lake)
        latest = filter(None, map(lake.head, graph.all_addresses()))
        heads = {str(commit.address): commit for commit in latest}
        served = next_generation(heads, last.commits)
        release = record_release(lake, graph, served)
        name = release.name if release else None
        statements = list(_views(lake, graph, served, heads, name))
        frames = records(served, heads) | {RELEASES: release_records(all_releases(lake), name)}
        fingerprint = digest(statements, [frame.rows() for frame in frames.values()])
        _lay_out(lake, _documents(served), _documents(last.commits))
        if fingerprint == last.fingerprint and _is_in_place(lake, fingerprint):
            return

        content = _database(lake.catalog.name, statements, frames)
        _record_generation(lake, [*served.values(), *heads.values()])
        record = Published(
            root=str(lake.root),
            tables=_names(graph),
            fingerprint=fingerprint,
            release=name,
            commits=served,
        )
        # The two files cannot change as one, so a third says when both have.
        _seal(lake).unlink(missing_ok=True)
        write_atomically(lake.root / "published.json", record.model_dump_json())
        # A client's log of writes to the old file must not be replayed onto the new one.
        Path(f"{lake.catalog}.wal").unlink(missing_ok=True)
        write_atomically(lake.catalog, content)
        write_atomically(_seal(lake), fingerprint)


def _seal(lake: Lake) -> Path:
    return lake.root / "catalogs" / "sealed"


def _is_in_place(lake: Lake, fingerprint: str) -> bool:
    seal = _seal(lake)
    return lake.catalog.exists() and seal.exists() and seal.read_text() == fingerprint


def _record_generation(lake: Lake, commits: Iterable[Commit]) -> None:
    paths = {lake.manifest_path(commit).relative_to(lake.root).as_posix() for commit in commits}
    record = Generation(published_at=datetime.now(UTC), manifests=sorted(paths))
    name = f"{record.published_at:%Y%m%dT%H%M%S%f}.json"
    write_atomically(lake.root / "catalogs" / name, record.model_dump_json())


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
        with connect(path := Path(folder, name), read_only=False, **_WRITING) as db:
            db.execute(";\n".join(["BEGIN", *statements, "COMMIT"]))
        return path.read_bytes()


def _views(
    lake: Lake,
    graph: Graph,
    served: Mapping[str, Commit],
    heads: Mapping[str, Commit],
    release: str | None,
) -> Iterator[str]:
    def select(table: Table, commits: Mapping[str, Commit], fold: str | None = None) -> str:
        parts = _parts(table.name, commits, fold)
        query = select_files(table, [f"{lake.root}/{f}" for p in parts for f in p.files.values()])
        if RELEASE not in table.added:
            return query
        return (
            f"SELECT *, {quote(release) if release else 'NULL'}::VARCHAR AS release FROM ({query})"
        )

    yield from ("CREATE SCHEMA final", "CREATE SCHEMA internal")
    resolution = _chosen_resolution(lake, served)
    custom = {path.stem: path for path in (SQL / "catalog").glob("*.sql")}
    # Custom views come last, since they may read any other table.
    for table, step in sorted(graph.writer.items(), key=lambda item: item[0].name in custom):
        query = select(table, served)
        if table.name in custom:
            yield f"CREATE VIEW internal.served_{table.name} AS {query}"
            query = custom[table.name].read_text(encoding="utf-8")
            if (latest := f"internal.latest_{table.name}") in query:
                yield f"CREATE VIEW {latest} AS {select(table, heads)}"
        yield f"CREATE VIEW {table.name} AS\n{query}"
        yield from _comments("VIEW", table.name, table)
        if is_in_final(step, table):
            # Other folds' files are left out, so that they need not be opened.
            rows = (
                f"FROM main.{table.name} WHERE fold = 'all'"
                if table.name in custom
                else select(table, served, "all")
            )
            cut = f" WHERE resolution = {resolution}" if "resolution" in table.schema else ""
            yield f"CREATE VIEW final.{table.name} AS FROM ({rows}){cut}"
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
    for column in (*table.columns, *table.added):
        yield f'COMMENT ON COLUMN {name}."{column.name}" IS {quote(column.description)}'
