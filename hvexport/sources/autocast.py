"""Running a model in FP32 even where its `forward` switches autocast on."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch

_NOTE = "autocast in forward is ignored: the export is FP32, and `build` chooses the precision"


@contextmanager
def autocast_ignored(notes: list[str]) -> Iterator[None]:
    """Adds a note to `notes` if the model tries to use it."""

    def enter(autocast: torch.autocast) -> torch.autocast:
        if autocast._enabled and _NOTE not in notes:
            notes.append(_NOTE)
        return autocast

    with patch.multiple(torch.autocast, __enter__=enter, __exit__=lambda *_: False):
        yield
