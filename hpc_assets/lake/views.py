"""The statements that give the catalog its views and their comments."""

from collections.abc import Iterator, Mapping

from hpc_assets.bundled import SQL
from hpc_assets.lake.commit import Commit, Stored
from hpc_assets.lake.duck import quote, select_files
from hpc_assets.lake.final_views import FINAL_VIEWS
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.releases import RELEASE, name_clustering
from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Step
from hpc_assets.lake.store import Lake, read_files


def is_in_final(step: Step, table: Table) -> bool:
    is_by_clustering = bool(step.live) and "clustering" in table.key
    return (
        is_by_clustering
        or "fold" in step.partitioned_by
        or not {"fold", "resolution"}.isdisjoint(table.key)
    )


def views(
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
    # As a literal, which lets DuckDB skip the other resolutions' row groups.
    literal = f"'{resolution!r}'::DOUBLE" if resolution else "NULL"
    custom = {path.stem: path for path in (SQL / "catalog").glob("*.sql")}
    # Custom views come last, since they may read any other table.
    for table, step in sorted(graph.writer.items(), key=lambda item: item[0].name in custom):
        if step.live:
            yield from _of_clustering(table, served, resolution) if is_in_final(step, table) else ()
            continue
        query = select(table, served)
        if table.name in custom:
            yield f"CREATE VIEW internal.served_{table.name} AS {query}"
            query = custom[table.name].read_text(encoding="utf-8")
            if (latest := f"internal.latest_{table.name}") in query:
                yield f"CREATE VIEW {latest} AS {select(table, heads)}"
        yield f"CREATE VIEW {table.name} AS\n{query}"
        yield from comments("VIEW", table.name, table)
        if is_in_final(step, table):
            # Other folds' files are left out, so that they need not be opened.
            rows = (
                f"FROM main.{table.name} WHERE fold = 'all'"
                if table.name in custom
                else select(table, served, "all")
            )
            cut = f" WHERE resolution = {literal}" if "resolution" in table.schema else ""
            yield f"CREATE VIEW final.{table.name} AS FROM ({rows}){cut}"
            yield from comments("VIEW", f"final.{table.name}", table)

    names = {table.name for table in graph.writer}
    for view in (view for view in FINAL_VIEWS if names.issuperset(view.reads)):
        yield f"CREATE VIEW {view.name} AS {view.query(graph.study)}"
        yield from comments("VIEW", view.name, view.table)


def _of_clustering(
    table: Table, served: Mapping[str, Commit], resolution: float | None
) -> Iterator[str]:
    atlas = next(iter(_parts("atlas", served, "all")), None)
    name = name_clustering(atlas.key, resolution) if atlas and resolution else ""
    rows = f"FROM main.{table.name} WHERE clustering = {quote(name)}"
    yield f"CREATE VIEW final.{table.name} AS {rows}"
    yield from comments("VIEW", f"final.{table.name}", table)


def _parts(name: str, commits: Mapping[str, Commit], fold: str | None = None) -> list[Stored]:
    return [
        commit.tables[name]
        for commit in commits.values()
        if name in commit.tables and (fold is None or commit.address.fold in (fold, None))
    ]


def _chosen_resolution(lake: Lake, served: Mapping[str, Commit]) -> float | None:
    paths = [path for path in lake.paths(_parts("chosen_model", served)) if path.exists()]
    return read_files(paths, "resolution").item() if paths else None


def comments(kind: str, name: str, table: Table) -> Iterator[str]:
    yield f"COMMENT ON {kind} {name} IS {quote(table.description)}"
    for column in (*table.columns, *table.added):
        yield f'COMMENT ON COLUMN {name}."{column.name}" IS {quote(column.description)}'
