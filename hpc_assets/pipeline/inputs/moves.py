"""How today's training data differ from those that a release was fitted on."""

from collections.abc import Iterator

from hpc_assets.lake.causes import RowChanges, row_changes
from hpc_assets.lake.commit import Address, Stored
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.rehearsal import Stage
from hpc_assets.lake.releases import Release
from hpc_assets.pipeline.inputs.pins import DRIFT


def moves_since(stage: Stage, graph: Graph, release: Release) -> Iterator[tuple[str, RowChanges]]:
    """By pinned table. The pins are rehearsed as a refit, so this holds under any release."""
    today: dict[str, Stored] = {}
    for step in graph.steps.values():
        pinned = release.commits.get(step.name)
        if pinned is None or DRIFT not in step.checks:
            continue
        inputs = {table: [today[table.name]] for table in step.reads}
        work = stage.work(graph, Address(step.name), inputs, pinned, refit=True)
        step.run(work)
        today |= work.tables
        for table in step.writes:
            if before := pinned.tables.get(table.name):
                yield table.name, row_changes(stage, table, before, today[table.name])
