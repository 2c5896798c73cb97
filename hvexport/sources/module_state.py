"""Undoing what a trace or a call leaves in a module."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def attributes_restored(module: nn.Module) -> Iterator[None]:
    """A model may cache a grid or mask in `forward`. One cached while tracing has no data."""
    tables = [vars(part) for part in module.modules()]
    holders = [value for table in tables for value in table.values()]
    containers = [*tables, *(value for value in holders if isinstance(value, dict | list))]
    saved = [(container, copy.copy(container)) for container in containers]
    try:
        yield
    finally:
        for container, contents in saved:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)
