"""Keeping a large model's peak memory down, and garbage collection short."""

import ctypes
import gc
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from hvexport.runtime.machine import peak_memory_mb

_MIN_PEAK_MB = 2000  # below this, a collection is not worth the 0.2 s that it takes


@contextmanager
def older_objects_frozen() -> Iterator[None]:
    """Keeps each garbage collection from walking all that exists already, such as PyTorch."""
    if gc.get_freeze_count():  # the application uses this feature itself
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def release_memory() -> None:
    """Returns the memory of discarded graphs and sessions to the system.

    A graph is full of reference cycles, and Python schedules their collection by object count, not
    by size.
    """
    if _is_large():
        gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Returns freed blocks to the system, since glibc holds on to those of up to 32 MB."""
    if _is_large() and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _is_large() -> bool:
    return (peak_memory_mb() or math.inf) > _MIN_PEAK_MB
