"""Keeping a large model's peak memory down."""

import ctypes
import gc
import math
import platform

from hvexport.runtime.machine import peak_memory_mb

_WORTH_RELEASING_MB = 2000  # below this, a fifth of a second each time is the greater cost


def release_memory() -> None:
    """Gives back what dropped graphs and sessions held.

    A graph is full of cycles, and Python collects those by their number, not by their size.
    """
    if (peak_memory_mb() or math.inf) > _WORTH_RELEASING_MB:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":  # which keeps freed blocks of up to 32 MB
            ctypes.CDLL(None).malloc_trim(0)
