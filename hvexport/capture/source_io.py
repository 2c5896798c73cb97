"""The names of a model's outputs, and its exceptions in one line."""

import dataclasses
import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvexport.capture.places import is_library
from hvexport.runtime.errors import InputError


def flatten_outputs(result: Any) -> dict[str, Tensor]:
    """The tensors in what `forward` returned, in order, named by where they stand in it.

    A lone tensor is `output`, items of a tuple or list are `output_0` and on, and keys and fields
    keep their names: `{"maps": [a, b]}` gives `maps_0` and `maps_1`. Other values are left out.
    """
    named = [(_output_name(path), tensor) for path, tensor in _walk(result, ())]
    if not named:
        raise InputError(f"forward returned {type(result).__name__}, with no tensor in it")
    if len(dict(named)) < len(named):
        raise InputError(f"two outputs have one name: {', '.join(name for name, _ in named)}")
    return dict(named)


def _walk(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if isinstance(node, Tensor):
        yield path, node
        return
    if hasattr(node, "_asdict"):
        node = node._asdict()
    elif dataclasses.is_dataclass(node) and not isinstance(node, Mapping):
        node = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _walk(child, (*path, key))


def _output_name(path: tuple[Any, ...]) -> str:
    parts = [re.sub(r"\W", "_", str(key)) for key in path]
    return "_".join(parts if parts and parts[0].isidentifier() else ["output", *parts])


def describe_error(error: BaseException) -> str:
    """One line: the exception, and the innermost line of the user's code that led to it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<") and not _is_machinery(Path(frame.filename))
    ]
    frames = [frame for frame in frames if not is_library(frame.filename)] or frames
    where = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    message = " ".join(str(error).split())[:300].rstrip(".")
    return f"{type(error).__name__}{': ' * bool(message)}{message}{where}"


def _is_machinery(path: Path) -> bool:
    return any(map(path.is_relative_to, (Path(torch.__file__).parent, Path(__file__).parents[1])))
