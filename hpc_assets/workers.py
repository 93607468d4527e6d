"""Per-slide work in worker processes, so that a native crash or a hang costs one slide."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from typing import TypeVar

from pebble import ProcessExpired, ProcessPool

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Lost:
    """The worker died or ran out of time, twice."""

    reason: str


def map_isolated(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int, time_limit_s: float
) -> Iterator[tuple[Item, Result | Lost]]:
    """Yield results as they finish. An exception raised by `work` ends the map."""
    lost = []
    for item, result in _attempt(work, items, workers, time_limit_s):
        if isinstance(result, Lost):
            lost.append(item)
        else:
            yield item, result
    # One at a time, in case the workers together ran out of memory.
    yield from _attempt(work, lost, 1, time_limit_s)


def _attempt(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int, time_limit_s: float
) -> Iterator[tuple[Item, Result | Lost]]:
    if not items:
        return
    # Forking a process that has run torch, Polars or gRPC threads can deadlock.
    pool = ProcessPool(
        min(workers, len(items)),
        initializer=_follow_parent,
        context=multiprocessing.get_context("spawn"),
    )
    try:
        futures = {pool.schedule(work, [item], timeout=time_limit_s): item for item in items}
        for future in as_completed(futures):
            result: Result | Lost
            try:
                result = future.result()
            except ProcessExpired as error:
                result = Lost(f"the slide reader crashed (exit code {error.exitcode})")
            except TimeoutError:
                result = Lost(f"reading passed compute.slide_time_limit_s ({time_limit_s:g} s)")
            yield futures.pop(future), result
    finally:
        pool.stop()
        pool.join()


def _follow_parent() -> None:
    """End this worker when its parent is killed, which would otherwise leave it waiting."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
