"""The names of a model's outputs."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from hvexport.runtime.errors import InputError


def flatten_outputs(result: Any) -> dict[str, Tensor]:
    """The tensors in what `forward` returned, in order, named by their position in it.

    A lone tensor is `output`, items of a tuple or list are `output_0` and on, and keys and fields
    keep their names: `{"maps": [a, b]}` gives `maps_0` and `maps_1`. Other values are left out.
    """
    named = [(_output_name(path), tensor) for path, tensor in _walk(result, ())]
    if not named:
        raise InputError(f"forward returned {type(result).__name__}, with no tensor in it")
    if len(dict(named)) < len(named):
        raise InputError(f"two outputs have one name: {', '.join(name for name, _ in named)}")
    return dict(named)


def kept_outputs[Value](outputs: dict[str, Value], kept: Sequence[str]) -> dict[str, Value]:
    """Those that `--keep-output` names, in the model's own order."""
    if unknown := [name for name in kept if name not in outputs]:
        raise InputError(f"the model has no output {unknown[0]!r}: it has {', '.join(outputs)}")
    return {name: value for name, value in outputs.items() if not kept or name in kept}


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
