"""A study's assets and jobs."""

from pathlib import Path

import dagster as dg

from hpc_assets.defs.assets import as_asset, reporting_to
from hpc_assets.defs.instance import RUN_LOCK, fail_dead_runs, run_lock
from hpc_assets.defs.walk import walk
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.store import Lake
from hpc_assets.pipeline.steps import STEPS
from hpc_assets.study.load import load_study, study_path


def definitions(path: Path | None = None) -> dg.Definitions:
    graph = Graph(load_study(study_path(path)), STEPS)
    return dg.Definitions(
        assets=[as_asset(graph, step) for step in graph.steps.values()],
        jobs=[
            _whole_study(graph, "study", "Bring every asset up to date, as `hpc run` does."),
            _whole_study(graph, "refit", "Pin today's discovery cohort and fit on it.", refit=True),
        ],
        resources={RUN_LOCK: run_lock(graph.study.lake)},
        # Steps spread their own work over the cores, and a process for each would only add delay.
        executor=dg.in_process_executor,
    )


def _whole_study(
    graph: Graph, name: str, description: str, refit: bool = False
) -> dg.JobDefinition:
    """An asset job cannot span several kinds of partition, so this one starts a run for each."""

    @dg.op(name=f"run_{name}", required_resource_keys={RUN_LOCK})
    def run(context: dg.OpExecutionContext) -> None:
        with reporting_to(context.log):
            fail_dead_runs(context.instance, graph.study.lake)
            computed = walk(context.instance, Lake(graph.study.lake), graph, STEPS, refit)
        context.log.info(f"Computed {len(computed)} partitions; the rest were up to date.")

    @dg.job(name=name, description=description)
    def job() -> None:
        run()

    return job
