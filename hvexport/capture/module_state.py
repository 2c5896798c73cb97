"""Undoing what a trace leaves in a module."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def attributes_restored(module: nn.Module) -> Iterator[None]:
    """A model may cache a grid or a mask in `forward`. One that a trace made has no values."""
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
