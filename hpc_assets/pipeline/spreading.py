"""Spreading per-slide work over this machine's processes, or over the study's cluster."""

import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from hpc_assets.cluster.devices import Share, gpu_count
from hpc_assets.cluster.dispatch import map_on_cluster, read_on_cluster
from hpc_assets.cluster.tasks import Model
from hpc_assets.errors import StudyError
from hpc_assets.lake.step import Work
from hpc_assets.progress import progress
from hpc_assets.threads import thread_pool
from hpc_assets.workers import Lost, map_isolated

Item = TypeVar("Item")
Result = TypeVar("Result")

_FEWEST_TO_SHARE = 32
"""Fewer slides would leave threads idle, and do better by sharing each slide's blocks."""


def map_slides(
    work: Work,
    label: str,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    slide_of: Callable[[Item], Path],
) -> Iterator[tuple[Item, Result | Lost]]:
    """For work that opens slide files, where a crash or a hang must cost only that slide."""
    compute = work.study.compute
    if compute.cluster and items:
        slides = [(item, slide_of(item)) for item in items]
        results = read_on_cluster(compute, work.lake.root, function, slides)
    else:
        results = map_isolated(function, items, compute.worker_count, compute.slide_time_limit_s)
    return progress(results, len(items), label)


def map_model(
    work: Work,
    load: Callable[[], Callable[[Item], Result]],
    items: Sequence[Item],
    uses_device: bool,
) -> Iterator[Result]:
    """Results as they finish, of a function that is slow to `load`."""
    compute, share = work.study.compute, _share(work) if uses_device else None
    model = Model(uuid.uuid4().hex, load, share)
    # A local cluster has a worker for each core, and a GPU has room for one model.
    gpus = gpu_count(compute.device) if share and compute.cluster in (None, "local") else 0
    if min(gpus, len(items)) > 1:
        return _on_each_gpu(model, items, gpus)
    if compute.cluster and not gpus:
        return (result for _, result in map_on_cluster(compute, work.lake.root, model, items))
    if uses_device or len(items) < _FEWEST_TO_SHARE:
        return map(load(), items)
    return _in_threads(load(), items)


def _in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """A slide to each thread, so that one's reading and writing overlap another's arithmetic."""
    with thread_pool() as pool:
        yield from pool.map(function, items)


def _share(work: Work) -> Share:
    import torch

    return Share(work.lake.root / "locks", work.study.compute.device, torch.get_num_threads())


def _on_each_gpu(model: Model[Item, Result], items: Sequence[Item], gpus: int) -> Iterator[Result]:
    for _, result in map_isolated(model, items, gpus, math.inf):
        if isinstance(result, Lost):
            raise StudyError(
                "A GPU's worker process died twice on one slide. Check the memory and the driver, "
                "or name one GPU in compute.device, and run again."
            )
        yield result
