"""How a process that runs the pipeline manages its memory. No result depends on it."""

import atexit
import ctypes
import gc
import platform
from functools import cache

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def tune_memory() -> None:
    """Best called before the heavy imports."""
    # Dagster and torch make a million objects that never die. By default Python searches them for
    # cycles again and again while they load, and several times more as it exits.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # glibc would hand each block of pixels back to the system, and fault the next in page by page.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
