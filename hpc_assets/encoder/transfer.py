"""Copies to and from a GPU that do not make the host wait for it. On a CPU, nothing is copied.

A plain `to(device)` or `item()` returns only when all the work queued before it is done, and the
GPU then idles until the host has queued more.
"""

from collections import deque
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return tensor.to(device)
    # Torch does not reuse the pinned block until the copy is done.
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def send_beside(array: NDArray[np.uint8], device: torch.device) -> Tensor:
    """A large copy, on a stream of its own, so that it runs during the work queued before it."""
    if device.type != "cuda":
        return send(torch.from_numpy(array), device)
    computing = torch.cuda.current_stream(device)
    copying = _copying_stream(computing.device)
    with torch.cuda.stream(copying):
        sent = send(torch.from_numpy(array), device)
    computing.wait_stream(copying)
    # Otherwise the next copy could take its memory before it has been read.
    sent.record_stream(computing)
    return sent


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Arrivals:
    """Results on their way to the host, in order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._queue: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()
        self.lag = int(device.type == "cuda")
        """How many results `ready` leaves, so that the device has work while the host waits."""

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, result: Tensor) -> None:
        # From a GPU, such a copy goes to pinned memory, and is whole once the event has passed.
        copy = result.detach().to("cpu", non_blocking=True)
        is_gpu = self._device.type == "cuda"
        event = torch.cuda.current_stream(self._device).record_event() if is_gpu else None
        self._queue.append((copy, event))

    def ready(self) -> list[Tensor]:
        return [self._next() for _ in range(len(self) - self.lag)]

    def rest(self) -> list[Tensor]:
        return [self._next() for _ in range(len(self))]

    def _next(self) -> Tensor:
        copy, event = self._queue.popleft()
        if event is not None:
            event.synchronize()
        # A clone is not pinned, so the caller may keep it.
        return copy.clone()
