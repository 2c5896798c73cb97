"""Detecting CPU contention from other processes, which makes timings unreliable."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from hvexport.runtime.machine import usable_cores

BUSY = "other work was using the cores"
_MIN_FREE_SHARE = 0.8
_PROBE_SECONDS, _PROBES = 0.08, 3
_CACHE_SECONDS = 15
_BLOCK = bytes(1 << 20)  # hashlib releases the GIL while it hashes a block this large


def is_busy(threads: int | None = None) -> bool:
    """Whether this many threads would have to share their cores. A brief burst does not count."""
    count = min(threads or usable_cores(), usable_cores())
    return all(_share_of_cores(count) < _MIN_FREE_SHARE for _ in range(_PROBES))


def untimed_threads(threads: int | None = None) -> int | None:
    """The thread count for work that is not timed.

    The threads of PyTorch and OpenVINO spin while they wait for each other. On a busy machine one
    of them is nearly always descheduled, so a single thread finishes sooner.
    """
    period = int(time.monotonic() / _CACHE_SECONDS)
    return 1 if threads == 1 or _was_busy(threads, period) else threads


@lru_cache(maxsize=4)
def _was_busy(threads: int | None, period: int) -> bool:
    return is_busy(threads)


def _share_of_cores(threads: int) -> float:
    """The ratio of CPU time to wall time that this many busy threads get, per thread.

    Unlike the load average, this covers only the cores that this process may use, and it reflects a
    container's CPU quota.
    """
    start, used = time.perf_counter(), time.process_time()

    def work(_: int) -> None:
        while time.perf_counter() < start + _PROBE_SECONDS:
            hashlib.sha256(_BLOCK)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    return (time.process_time() - used) / (threads * (time.perf_counter() - start))
