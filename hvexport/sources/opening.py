"""Opens a model for export, even one that PyTorch cannot run at batch 1."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from torch import nn

from hvexport.options.model import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.sources.kinds import with_implied_options
from hvexport.sources.source import ForwardError, Source, open_source


@contextmanager
def open_model(model: str | Path | nn.Module, options: ModelOptions) -> Iterator[Source]:
    """`open_source`, and also for a model that `squeeze()` breaks at batch 1.

    The export keeps the batch axis, so such a model's reference is `Portable.reference`.
    """
    options = with_implied_options(model, options)
    with ExitStack() as stack:
        try:
            source = stack.enter_context(open_source(model, options))
        except ForwardError as error:
            if options.batch != 1:
                raise
            try:
                pair = stack.enter_context(open_source(model, replace(options, batch=2)))
            except InputError:
                raise error from error.__cause__
            inputs = tuple(
                replace(s, shape=(1, *s.shape[1:])) if s.batched else s for s in pair.inputs
            )
            sampler = replace(pair.sampler, inputs=inputs)
            source = replace(pair, inputs=inputs, options=options, sampler=sampler)
        yield source
