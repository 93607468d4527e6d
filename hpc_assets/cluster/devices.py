"""Sharing a machine's GPUs or cores among the worker processes that run a network on it."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from zlib import crc32

from filelock import BaseFileLock, FileLock, Timeout

from hpc_assets.study.compute import available_cores

_SECONDS_BETWEEN_TRIES = 0.1


@dataclass(frozen=True)
class Share:
    locks: Path
    device: str
    threads: int
    """Those of the run's own process. torch rounds differently with another number."""

    @contextmanager
    def taken(self) -> Iterator[None]:
        import torch

        if gpus := gpu_count(self.device):
            if not self.device.startswith("cuda:"):
                # The current device belongs to the thread, so it is set for every slide.
                torch.cuda.set_device(_own_gpu(self.locks, gpus)[0])
            yield
            return
        cores = available_cores()
        threads = min(self.threads, len(cores))
        torch.set_num_threads(threads)
        # Workers with the same cores take turns, so that there is no more than a thread a core.
        name = f"cores-{socket.gethostname()}-{crc32(str(cores).encode())}"
        turns = [self.locks / f"{name}-{turn}.lock" for turn in range(len(cores) // threads)]
        while not (lock := next(filter(None, map(_try_lock, turns)), None)):
            time.sleep(_SECONDS_BETWEEN_TRIES)
        try:
            yield
        finally:
            lock.release()


def gpu_count(device: str) -> int:
    """How many of this machine's GPUs `compute.device` allows."""
    import torch

    found = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    return min(found, 1) if device.startswith("cuda:") else found


@cache
def _own_gpu(locks: Path, gpus: int) -> tuple[int, BaseFileLock]:
    """Kept until the process ends. Workers double up only once every GPU has one."""
    import torch

    names = [torch.cuda.get_device_properties(index).uuid for index in range(gpus)]
    places = ((i, locks / f"gpu-{names[i]}-{place}.lock") for place in count() for i in range(gpus))
    return next((index, lock) for index, path in places if (lock := _try_lock(path)))


def _try_lock(path: Path) -> BaseFileLock | None:
    lock = FileLock(path, blocking=False, thread_local=False)
    with suppress(Timeout):
        lock.acquire()
        return lock
    return None
