"""Using all cores for many small PyTorch operators.

PyTorch's own threads wait for each other after every operator. As soon as another program wants
a core, that waiting takes far longer than the operators do.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from hvexport.sources.threads import torch_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_WORKERS = 4  # more would only queue for the interpreter, each with its own scratch memory


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map`, with each call on one core."""
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_WORKERS))
    with torch_threads(1), pool:
        return list(pool.map(function, items))
