"""Spreading per-slide work over this machine's processes, or over the study's cluster."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from hpc_assets.lake.step import Work
from hpc_assets.progress import progress
from hpc_assets.workers import Lost, map_isolated

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_slides(
    work: Work,
    label: str,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    slide_of: Callable[[Item], Path],
) -> Iterator[tuple[Item, Result | Lost]]:
    """For work that opens slide files, where a crash or a hang must cost only that slide."""
    compute = work.study.compute
    results = map_isolated(function, items, compute.worker_count, compute.slide_time_limit_s)
    return progress(results, len(items), label)


def map_model(
    work: Work,
    load: Callable[[], Callable[[Item], Result]],
    items: Sequence[Item],
    uses_device: bool,
) -> Iterator[Result]:
    """Results as they finish, of a function that is slow to `load`."""
    return map(load(), items)
