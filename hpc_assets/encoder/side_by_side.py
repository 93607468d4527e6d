"""A batch to each CPU thread. Threads that shared one would wait for each other at every layer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Batch = TypeVar("Batch")
Result = TypeVar("Result")

_MOST_AT_ONCE = 16
"""Each holds a batch's activations. Further threads share the batches."""


def side_by_side(function: Callable[[Batch], Result], batches: Iterable[Batch]) -> Iterator[Result]:
    """In order, on torch's number of threads."""
    threads = torch.get_num_threads()
    at_once = min(threads, _MOST_AT_ONCE)
    pool = ThreadPoolExecutor(at_once, "network", torch.set_num_threads, (threads // at_once,))
    ahead: deque[Future[Result]] = deque()
    try:
        for batch in batches:
            ahead.append(pool.submit(function, batch))
            if len(ahead) > at_once:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
    finally:
        pool.shutdown(cancel_futures=True)
        # Threads that start later take the number that was set last.
        torch.set_num_threads(threads)
