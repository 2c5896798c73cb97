"""What users can say about a model. The CLI, recipes and the API all pass through these checks."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hvexport.runtime.errors import InputError
from hvexport.runtime.flags import MAX_BATCH

MAX_SIDE = 8192
OPSETS = range(18, 24)
DTYPES = ("float32", "int64", "int32", "uint8", "bool")


@dataclass(frozen=True)
class InputShape:
    """One argument of `forward`, batch axis included. An empty name takes the argument's own."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"


@dataclass(frozen=True)
class ModelOptions:
    """How to make, feed and describe a model. `None` means the model's own setting.

    Each field also takes its command-line spelling (`size="256x320"`, `args=["depth=2"]`,
    `inputs=["mask=1x1x64x64:bool"]`, `mean="0.5,0.5,0.5"`, `labels="classes.txt"`).
    """

    weights: Path | None = None
    weights_key: str | None = None
    pretrained: bool = False
    untrained: bool = False
    size: tuple[int, int] | None = None
    batch: int | Literal["dynamic"] = 1
    dynamic_size: bool = False
    opset: int = 20
    args: Mapping[str, Any] = field(default_factory=dict)
    features: bool = False
    inputs: tuple[InputShape, ...] = ()
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    crop: float | None = None
    crop_mode: str | None = None
    interpolation: str | None = None
    labels: tuple[str, ...] | None = None
    example_args: tuple[Any, ...] | None = None
    example_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, parse in _PARSERS.items():
            if (value := getattr(self, name)) is None:
                continue
            try:
                object.__setattr__(self, name, parse(value))
            except (TypeError, ValueError) as error:
                raise InputError(f"cannot use {value!r} for {name}: {error}") from error
        if (self.weights is not None) + self.pretrained + self.untrained > 1:
            raise InputError("give only one of --weights, --pretrained and --untrained")
        if self.weights_key is not None and self.weights is None and not self.pretrained:
            raise InputError("--weights-key picks an entry of a checkpoint: give --weights too")
        if self.size and self.inputs:
            raise InputError("give --size or --input, not both: --input holds the size")
        has_examples = self.example_args is not None or self.example_kwargs is not None
        if has_examples and (self.size or self.inputs):
            raise InputError("the example arguments hold the shapes: leave out size and inputs")
        if self.opset not in OPSETS:
            raise InputError(f"--opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {self.opset}")


def _dims(value: Any) -> tuple[int, ...]:
    parts = value if isinstance(value, Iterable) and not isinstance(value, str) else None
    texts = [str(part).strip() for part in parts or re.split("[xX\u00d7,]", str(value))]
    if not all(text.isdecimal() and int(text) > 0 for text in texts):
        raise ValueError("give positive whole numbers, as in 224 or 256x320")
    return tuple(map(int, texts))


def _size(value: Any) -> tuple[int, int]:
    dims = _dims(value)
    if len(dims) > 2:
        raise ValueError("give one side or HxW, as in 224 or 256x320; --input takes whole shapes")
    if max(dims) > MAX_SIDE:
        raise ValueError(f"a side may be at most {MAX_SIDE}")
    return dims[0], dims[-1]


def _batch(value: Any) -> int | str:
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
    except (ValueError, SyntaxError):
        return words.get(text.lower(), text)


def _args(value: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    pairs = [item.partition("=") for item in ([value] if isinstance(value, str) else value)]
    if not all(key.isidentifier() and equals for key, equals, _ in pairs):
        raise ValueError("write each as KEY=VALUE")
    return {key: _literal(text) for key, _, text in pairs}


def _input(value: Any, name: str = "") -> InputShape:
    """From `[NAME=]SHAPE[:DTYPE]`, a shape, or an example tensor."""
    if isinstance(value, InputShape):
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
    return InputShape(name, _dims(value), dtype)


def _inputs(value: Any) -> tuple[InputShape, ...]:
    if isinstance(value, Mapping):
        return tuple(_input(shape, name) for name, shape in value.items())
    return tuple(map(_input, [value] if isinstance(value, str) else value))


def _floats(value: Any) -> tuple[float, ...]:
    if isinstance(value, str):
        value = value.strip("[]()").replace(",", " ").split()
    return tuple(map(float, value if isinstance(value, Iterable) else [value]))


def _labels(value: Any) -> tuple[str, ...]:
    if not isinstance(value, str | Path):
        return tuple(map(str, value))
    # Imported here so that `--help` does not load NumPy.
    from hvexport.runtime.labels import read_class_names

    return read_class_names(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "weights": lambda value: Path(value).expanduser(),
    "size": _size,
    "batch": _batch,
    "args": _args,
    "inputs": _inputs,
    "mean": _floats,
    "std": _floats,
    "crop": float,
    "labels": _labels,
    "example_args": lambda value: tuple(value) if isinstance(value, tuple | list) else (value,),
    "example_kwargs": dict,
}
