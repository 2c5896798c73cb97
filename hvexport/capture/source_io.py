"""A source's inputs and outputs: their names and shapes, and seeded samples."""

import dataclasses
import inspect
import math
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvexport.options import InputShape, ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.images import synthetic_images
from hvexport.runtime.tensors import Feeds, InputSpec

# torch.export takes an axis of size 1 for a constant.
TRACED_DYNAMIC_BATCH = 2
MAX_INPUT_VALUES = 1 << 27


def module_inputs(
    module: nn.Module, options: ModelOptions, own_size: tuple[int, int]
) -> tuple[InputSpec, ...]:
    """`--input`, or else one image for each argument that `forward` requires."""
    arguments = [
        argument
        for argument in inspect.signature(module.forward).parameters.values()
        if argument.kind in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD)
    ]
    names = [argument.name for argument in arguments]
    given = options.inputs
    if not given:
        image = InputShape("", (1, _channels(module), *(options.size or own_size)))
        given = (image,) * max(1, sum(a.default is a.empty for a in arguments))
    if all(shape.name in names for shape in given):
        given = tuple(sorted(given, key=lambda shape: names.index(shape.name)))
        if [shape.name for shape in given] != names[: len(given)]:
            raise InputError(f"--input must give forward's arguments from the first on: {names}")
    names += [f"input_{index}" for index in range(len(names), len(given))]
    if len(given) == 1:
        names = ["input"]
    return with_batch(
        [
            InputSpec(s.name or name, s.shape, s.dtype)
            for s, name in zip(given, names, strict=False)
        ],
        options,
    )


def _channels(module: nn.Module) -> int:
    """Grey and multispectral models show in their stem. A wider first layer is taken for RGB."""
    stems = [m.in_channels for m in module.modules() if isinstance(m, nn.Conv2d)]
    return 3 if not stems or 3 in stems or stems[0] > 16 else stems[0]


def with_batch(inputs: Sequence[InputSpec], options: ModelOptions) -> tuple[InputSpec, ...]:
    """Every input's first axis is the batch: `--batch` if that was given, or else their own."""
    if len({spec.name for spec in inputs}) < len(inputs):
        raise InputError("each --input needs a name of its own")
    batch = TRACED_DYNAMIC_BATCH if options.batch == "dynamic" else options.batch
    if batch == 1:
        own = {spec.shape[0] for spec in inputs}
        if len(own) > 1:
            raise InputError(
                "the first axis of every input must be the batch, so give them one size"
            )
        batch = own.pop()
    sized = tuple(dataclasses.replace(spec, shape=(batch, *spec.shape[1:])) for spec in inputs)
    if (values := sum(math.prod(spec.shape) for spec in sized)) > MAX_INPUT_VALUES:
        raise InputError(
            f"an input of {values:,} values is past the limit of {MAX_INPUT_VALUES:,}: "
            "lower --size or --batch"
        )
    return sized


def sample_inputs(
    inputs: Sequence[InputSpec],
    seed: int,
    batch: int | None = None,
    size: tuple[int, int] | None = None,
) -> Feeds:
    """`size` applies to the rank-4 inputs that are as large as the first of them."""
    traced = next((spec.shape[2:] for spec in inputs if len(spec.shape) == 4), None)
    feeds = {}
    for index, spec in enumerate(inputs):
        sides = size if size and spec.shape[2:] == traced else spec.shape[2:]
        shape = (batch or spec.shape[0], *spec.shape[1:2], *sides)
        own_seed = (seed + 1_000_003 * index) % 2**32
        random = np.random.RandomState(own_seed)
        if np.dtype(spec.dtype).kind != "f":
            # 0 and 1 are valid as indices, masks and flags alike.
            values = random.randint(0, 256 if spec.dtype == "uint8" else 2, shape)
            feeds[spec.name] = values.astype(spec.dtype)
        elif len(shape) == 4:
            feeds[spec.name] = synthetic_images(shape, own_seed).astype(spec.dtype, copy=False)
        else:
            feeds[spec.name] = random.standard_normal(shape).astype(spec.dtype)
    return feeds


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
    """One line: the exception, and the innermost line outside torch and hvexport that led to it."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    frames = [
        f" (at {frame.filename}:{frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<")
        if not any(Path(frame.filename).is_relative_to(folder) for folder in libraries)
    ]
    message = " ".join(str(error).split())[:300].rstrip(".")
    return f"{type(error).__name__}{': ' * bool(message)}{message}{frames[-1] if frames else ''}"
