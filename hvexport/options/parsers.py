"""Parsing an option's value, as given on the command line, in a recipe or in Python.

Anything that needs NumPy is imported on use, so that `--help` stays quick.
"""

import ast
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvexport.runtime.bench.flags import MAX_BATCH

if TYPE_CHECKING:
    from hvexport.runtime.tensor_spec import InputSpec

MAX_SIDE = 8192
DTYPES = ("float32", "int64", "int32", "uint8", "bool")


def _dims(value: Any) -> tuple[int, ...]:
    parts = value if isinstance(value, Iterable) and not isinstance(value, str) else None
    texts = [str(part).strip() for part in parts or re.split("[xX\u00d7,]", str(value))]
    if not all(text.isdecimal() and int(text) > 0 for text in texts):
        raise ValueError("give positive whole numbers, as in 224 or 256x320")
    return tuple(map(int, texts))


def parse_size(value: Any) -> tuple[int, int]:
    dims = _dims(value)
    if len(dims) > 2:
        raise ValueError("give one side or HxW, as in 224 or 256x320; --input takes whole shapes")
    if max(dims) > MAX_SIDE:
        raise ValueError(f"a side may be at most {MAX_SIDE}")
    return dims[0], dims[-1]


def parse_batch(value: Any) -> int | str:
    if value == "dynamic":
        return "dynamic"
    if not (str(value).isdecimal() and 1 <= int(value) <= MAX_BATCH):
        raise ValueError(f"give a whole number from 1 to {MAX_BATCH}, or 'dynamic'")
    return int(value)


def _literal(text: str) -> Any:
    """A Python literal, true, false or none; anything else is the text itself."""
    words = {"true": True, "false": False, "none": None}
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        return words.get(text.lower(), text)


def parse_args(value: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    pairs = [item.partition("=") for item in ([value] if isinstance(value, str) else value)]
    if not all(key.isidentifier() and equals for key, equals, _ in pairs):
        raise ValueError("write each as KEY=VALUE")
    return {key: _literal(text) for key, _, text in pairs}


def _input(value: Any, name: str = "") -> InputSpec:
    """From `[NAME=]SHAPE[:DTYPE]`, a shape, or an example tensor."""
    from hvexport.runtime.tensor_spec import InputSpec, TensorSpec

    if isinstance(value, TensorSpec):
        return value
    dtype = "float32"
    if isinstance(value, str):
        given, _, rest = value.rpartition("=")
        value, _, suffix = rest.partition(":")
        name, dtype = given or name, suffix or dtype
    elif hasattr(value, "dtype"):
        value, dtype = tuple(value.shape), str(value.dtype).removeprefix("torch.")
    if dtype not in DTYPES:
        raise ValueError(f"the type must be one of {', '.join(DTYPES)}")
    return InputSpec(name, _dims(value), dtype)


def parse_inputs(value: Any) -> tuple[InputSpec, ...]:
    if isinstance(value, Mapping):
        return tuple(_input(shape, name) for name, shape in value.items())
    return tuple(map(_input, [value] if isinstance(value, str) else value))


def parse_floats(value: Any) -> tuple[float, ...]:
    if isinstance(value, str):
        value = value.strip("[]()").replace(",", " ").split()
    return tuple(map(float, value if isinstance(value, Iterable) else [value]))


def parse_labels(value: Any) -> tuple[str, ...]:
    if not isinstance(value, str | Path):
        return tuple(map(str, value))
    from hvexport.data.labels import read_class_names

    return read_class_names(value)


def parse_names(value: str | Iterable[str]) -> tuple[str, ...]:
    """Names, each of which may itself be a comma-separated list."""
    texts = [value] if isinstance(value, str) else value
    return tuple(dict.fromkeys(name for text in texts for name in text.split(",")))


def parse_call_arguments(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)
