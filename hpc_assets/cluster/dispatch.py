"""Sending items to a cluster, and collecting their results."""

import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from hpc_assets.cluster.connection import Cluster, connect, one_cluster
from hpc_assets.cluster.tasks import Reading, own_version, read_slide, run_task
from hpc_assets.errors import StudyError
from hpc_assets.progress import log
from hpc_assets.study.compute import Compute
from hpc_assets.workers import Lost

if TYPE_CHECKING:
    from distributed import Future

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_BETWEEN_CHECKS = 15


def map_on_cluster(
    compute: Compute, lake_root: Path, function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[tuple[Item, Result]]:
    """Yield results as they finish. Dask gives a lost worker's items to another."""
    # A worker that finds this file has this very lake, and not a copy at the same path.
    probe = lake_root / "scratch" / f"{uuid.uuid4().hex}.probe"
    task = partial(run_task, str(probe), own_version(), pickle.dumps(function))
    with connect(compute, lake_root) as cluster:
        probe.parent.mkdir(exist_ok=True)
        probe.touch()
        futures = cluster.client.map(task, list(map(pickle.dumps, items)), pure=False)
        waiting = {future.key: item for future, item in zip(futures, items, strict=True)}
        try:
            for key, result in _as_finished(cluster, futures, compute.queue_time_limit_s):
                yield waiting[key], result
        finally:
            for future in futures:
                future.release()
            probe.unlink(missing_ok=True)


def read_on_cluster(
    compute: Compute,
    lake_root: Path,
    function: Callable[[Item], Result],
    slides: Sequence[tuple[Item, Path]],
) -> Iterator[tuple[Item, Result | Lost]]:
    """As `map_isolated`, for items with the slide that each opens."""
    read = partial(read_slide, function, compute.slide_time_limit_s)
    lost = []
    with one_cluster():
        for slide, reading in map_on_cluster(compute, lake_root, read, slides):
            if isinstance(result := _if_seen(slide[1], reading), Lost):
                lost.append(slide)
            else:
                yield slide[0], result
        # One at a time, in case the workers together ran out of memory.
        for slide in lost:
            ((_, reading),) = map_on_cluster(compute, lake_root, read, [slide])
            yield slide[0], _if_seen(slide[1], reading)


def _if_seen(slide: Path, reading: Reading) -> Any:
    if reading.blind_host and os.access(slide, os.R_OK):
        raise StudyError(
            f"The Dask worker on {reading.blind_host} cannot read {slide}. Mount the slides on "
            "every worker, at the same path and with the same rights."
        )
    return reading.result


def _as_finished(
    cluster: Cluster, futures: Sequence["Future[Any]"], queue_time_limit_s: float
) -> Iterator[tuple[Any, Any]]:
    finished: SimpleQueue[Future[Any]] = SimpleQueue()
    for future in futures:
        future.add_done_callback(finished.put)
    interval = min(_SECONDS_BETWEEN_CHECKS, queue_time_limit_s)
    left, checked_at = len(futures), time.monotonic()
    had_workers_at = checked_at
    while left:
        with suppress(Empty):
            future = finished.get(timeout=interval)
            if found := _fetch(future, interval):
                left -= 1
                yield future.key, found[0]
            else:
                finished.put(future)
        if left and (now := time.monotonic()) - checked_at >= interval:
            checked_at = now
            cluster.refill()
            if cluster.client.status != "running" or cluster.client.nthreads():
                had_workers_at = now
            elif now - had_workers_at < queue_time_limit_s:
                log.info("Waiting for the cluster's workers to start")
            else:
                raise StudyError(
                    f"The cluster has had no workers for {queue_time_limit_s:g} s "
                    f"(compute.queue_time_limit_s). {cluster.advice}"
                )


def _fetch(future: "Future[Result]", timeout: float) -> tuple[Result] | None:
    """None if the result was lost with its worker, and is being computed again."""
    from distributed import KilledWorker

    again = "Finished slides are kept, and none is quarantined for this. Run again"
    try:
        result = future.result(timeout)
    except TimeoutError:
        if future.status == "error":
            raise
        return None
    except KilledWorker as error:
        raise StudyError(
            f"{error.allowed_failures + 1} Dask workers died on one slide. {again}, with more "
            "memory or time for each worker."
        ) from error
    except CancelledError as error:
        raise StudyError(f"The Dask scheduler was lost. {again}.") from error
    # Otherwise Dask would compute it again if its worker died.
    future.release()
    return (result,)
