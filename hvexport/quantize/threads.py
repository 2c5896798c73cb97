"""Runs many small PyTorch operators in parallel, one per core.

PyTorch's intra-op threads synchronize after every operator. As soon as another program competes for
a core, that takes far longer than the operators themselves.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from hvexport.sources.threads import torch_threads

_MAX_WORKERS = 4  # more would only queue for the GIL, each with its own scratch memory


def workers() -> int:
    return min(torch.get_num_threads(), _MAX_WORKERS)


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """A parallel `map` in which each call uses one core."""
    pool = ThreadPoolExecutor(workers())
    with torch_threads(1), pool:
        return list(pool.map(function, items))
