"""What the UI shows of a commit. Users' text goes in tables, which are not rendered as Markdown."""

import base64
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import dagster as dg

from hpc_assets.lake.build import Built, Snapshot
from hpc_assets.lake.commit import Commit
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.schema import Table
from hpc_assets.lake.step import Step
from hpc_assets.lake.store import Lake, read_files
from hpc_assets.pipeline.report import PAGE, REPORT
from hpc_assets.pipeline.results import render, results_of
from hpc_assets.report.server import REPORT_URL
from hpc_assets.study.model import Study

_PREVIEW_ROWS = 8
_PROBLEMS_SHOWN = 100


def column_schema(table: Table) -> dg.TableSchema:
    return dg.TableSchema(
        [
            dg.TableColumn(
                column.name,
                column.sql_type,
                column.description,
                dg.TableColumnConstraints(nullable=column.is_nullable),
            )
            for column in table.columns
        ]
    )


def describe(lake: Lake, graph: Graph, built: Built) -> dict[str, Any]:
    commit = built.commit
    step = graph.steps[commit.address.asset]
    table, partitions = step.writes[0], filter(None, map(lake.head, graph.addresses(step)))
    stored = commit.tables[table.name]
    first_file = lake.paths([stored])[:1]
    rows = read_files(first_file, limit=_PREVIEW_ROWS).to_dicts() if first_file else []
    return {
        "dagster/row_count": sum(each.tables[table.name].rows for each in partitions),
        **({"dagster/partition_row_count": stored.rows} if step.partitioned_by else {}),
        "preview": _table(rows, table.schema),
        "recomputed": built.is_new,
        "settings": dg.MetadataValue.json(commit.settings),
        **commit.facts,
        **_plots(lake, graph, commit),
        **({"report": dg.MetadataValue.path(lake.root / PAGE)} if PAGE in stored.documents else {}),
    }


def links(study: Study, step: Step) -> dict[str, dg.MetadataValue[str]]:
    """A browser follows no `file:` link from a served page, so `hpc ui` serves the report too."""
    if REPORT not in step.writes:
        return {}
    address = os.environ.get(REPORT_URL) or (study.lake / PAGE).as_uri()
    return {"open_report": dg.MetadataValue.url(address)}


def _plots(lake: Lake, graph: Graph, commit: Commit) -> Mapping[str, dg.MetadataValue[str]]:
    step, snapshot = graph.steps[commit.address.asset], Snapshot(lake, graph)
    # Another command may have moved the inputs on since.
    if step.group == "inputs" or snapshot.current(commit.address) != commit:
        return {}
    from hpc_assets.report.figures.index import key_drawings

    written = {table: [commit.tables[table.name]] for table in step.writes}
    parts = snapshot.inputs(commit.address) | written
    plots = {}
    for drawing in key_drawings(step.name, results_of(graph.study, lake, parts)):
        png = base64.b64encode(render(lake, drawing).png.read_bytes()).decode()
        plots[f"plot: {drawing.title}"] = dg.MetadataValue.md(f"![](data:image/png;base64,{png})")
    return plots


def check_results(commit: Commit) -> list[dg.AssetCheckResult]:
    return [
        dg.AssetCheckResult(
            check_name=name,
            passed=not problems,
            severity=dg.AssetCheckSeverity.WARN,
            metadata={
                "problems": len(problems),
                "first_problems": _table(
                    map(asdict, problems[:_PROBLEMS_SHOWN]), ("subject", "message")
                ),
            },
        )
        for name, problems in commit.problems.items()
    ]


def _table(rows: Iterable[Mapping[str, Any]], names: Iterable[str]) -> dg.TableMetadataValue:
    records = [dg.TableRecord({name: _cell(value) for name, value in row.items()}) for row in rows]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(n) for n in names]))


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return f"[{value[0]:.3g}, ...] ({len(value)} values)"
    return float(f"{value:.5g}") if isinstance(value, float) else value
