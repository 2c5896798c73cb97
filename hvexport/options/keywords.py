"""Giving an API function the keywords of an options class, for editors and for `help()`."""

import inspect
import os
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from hvexport.options.declaration import declared, given_types

ModelName = str | Path | nn.Module
Output = str | os.PathLike[str] | None


class ModelFunction[**Keywords, Result](Protocol):
    def __call__(
        self,
        model: ModelName,
        output: Output = None,
        *args: Keywords.args,
        **kwargs: Keywords.kwargs,
    ) -> Result: ...


class _Decorator[**Keywords](Protocol):
    def __call__[Result](
        self, function: Callable[[ModelName, Output, dict[str, Any]], Result]
    ) -> ModelFunction[Keywords, Result]: ...


def keywords_of[**Keywords](options: Callable[Keywords, object]) -> _Decorator[Keywords]:
    """The decorated function gets the keywords that its caller gave, as a dictionary."""

    def decorate[Result](
        function: Callable[[ModelName, Output, dict[str, Any]], Result],
    ) -> ModelFunction[Keywords, Result]:
        def with_keywords(model: ModelName, output: Output = None, **given: Any) -> Result:
            return function(model, output, given)

        own, types = inspect.signature(with_keywords), given_types(options)
        parameters, lines = list(own.parameters.values())[:2], ["", "Keywords:"]
        for name, option in declared(options).items():
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(
                inspect.Parameter(name, kind, default=option.default, annotation=types[name])
            )
            lines += textwrap.wrap(
                f"{name}: {option.text}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8
            )
        returned = inspect.signature(function).return_annotation
        wrapper: Any = with_keywords
        wrapper.__signature__ = inspect.Signature(parameters, return_annotation=returned)
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": returned}
        wrapper.__doc__ = "\n".join([inspect.getdoc(function) or "", *lines])
        wrapper.__name__ = wrapper.__qualname__ = function.__name__
        wrapper.__module__ = function.__module__
        return wrapper  # type: ignore[no-any-return]

    return decorate
