"""Drops the attention masks that DETR and its relatives derive from `pixel_mask`.

No input is padded, so they hide nothing. With a dynamic size they cannot be folded, and would add
a tokens x tokens matrix to every attention's scores.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from torch import nn

from hvexport.runtime.tensor_spec import Feeds

_MASKS = ("attention_mask", "encoder_attention_mask")


def drop_padding_masks(model: Any, run: Callable[[], Feeds], expected: Feeds) -> None:
    """Leaves the model as it was unless `run` still gives exactly `expected`."""
    halves = [getattr(model.base_model, name, None) for name in ("encoder", "decoder")]
    hooks = [
        part.register_forward_pre_hook(_without_masks, with_kwargs=True)
        for half in halves
        if isinstance(half, nn.Module)
        for part in half.modules()  # in a trace, an encoder given no mask makes its own
    ]
    with suppress(AttributeError, TypeError):  # the model requires a mask
        if hooks and all(np.array_equal(array, expected[name]) for name, array in run().items()):
            return
    for hook in hooks:
        hook.remove()


def _without_masks(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {name: None if name in _MASKS else value for name, value in kwargs.items()}
