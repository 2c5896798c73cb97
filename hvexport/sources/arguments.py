"""How a flat list of tensors, which is all that an ONNX file takes, becomes a call of `forward`."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hvexport.options.model import ModelOptions
from hvexport.options.parsers import DTYPES
from hvexport.runtime.errors import InputError
from hvexport.runtime.tensor_spec import Feeds, InputSpec
from hvexport.sources.hf.module import ImageModel

# torch.export treats an axis of size 1 as constant.
TRACED_DYNAMIC_BATCH = 2
MAX_INPUT_VALUES = 1 << 27


@dataclass(frozen=True)
class Arguments:
    inputs: tuple[InputSpec, ...]
    arrange: Callable[[Sequence[Tensor]], tuple[Sequence[Any], Mapping[str, Any]]]
    """From one tensor for each input to the positional and keyword arguments."""
    examples: Feeds | None = None


def arguments_for(module: nn.Module, options: ModelOptions, size: tuple[int, int]) -> Arguments:
    if options.has_examples:
        return _from_examples(module, options)
    return _from_signature(module, options, size)


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    """The parameters of `forward`, without `*args` and `**kwargs`."""
    if isinstance(module, torch.jit.ScriptModule):
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        return [
            inspect.Parameter(
                a.name.partition(".")[0], kind, default=None if a.has_default_value() else empty
            )
            for a in module.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        ]
    found = inspect.signature(module.forward).parameters.values()
    return [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _from_signature(module: nn.Module, options: ModelOptions, size: tuple[int, int]) -> Arguments:
    """`--input`, or else one image for each argument that `forward` requires."""
    parameters = _parameters(module)
    names, given = [parameter.name for parameter in parameters], options.inputs
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    if not given:
        image = InputSpec("", (1, _channels(module), *(options.size or size)))
        given, targets = (image,) * max(1, len(required)), required or names
    elif all(shape.name in names for shape in given):
        given = tuple(sorted(given, key=lambda shape: names.index(shape.name)))
        targets = [shape.name for shape in given]
        if missing := [name for name in required if name not in targets]:
            raise InputError(f"forward also needs {', '.join(missing)}: give an --input for each")
    else:
        targets = names
    targets = [*targets, *(f"input_{index}" for index in range(len(targets), len(given)))]
    positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
    by_position = [
        name not in names or (name in positional and targets[: n + 1] == positional[: n + 1])
        for n, name in enumerate(targets)
    ]

    def arrange(tensors: Sequence[Tensor]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        placed = list(zip(tensors, targets, by_position, strict=False))
        keywords = {name: tensor for tensor, name, in_order in placed if not in_order}
        return [tensor for tensor, _, in_order in placed if in_order], keywords

    keeps_names = len(given) > 1 or isinstance(module, ImageModel)
    specs = [
        InputSpec(shape.name or (name if keeps_names else "input"), shape.shape, shape.dtype)
        for shape, name in zip(given, targets, strict=False)
    ]
    return Arguments(with_batch(specs, options), arrange)


def _from_examples(module: nn.Module, options: ModelOptions) -> Arguments:
    """The tensors become the inputs, in order. Any other value is fixed in the file."""
    tree = (tuple(options.example_args or ()), dict(options.example_kwargs or {}))
    pairs, structure = pytree.tree_flatten_with_path(tree)
    slots = [index for index, (_, leaf) in enumerate(pairs) if isinstance(leaf, Tensor)]
    if not slots:
        raise InputError("example_args and example_kwargs hold no tensor: give at least one")
    positional = [p.name for p in _parameters(module) if p.kind != p.KEYWORD_ONLY]
    specs, examples = [], {}
    for path, tensor in (pairs[slot] for slot in slots):
        name = _input_name(path, positional) if len(slots) > 1 else "input"
        tensor = tensor.detach().cpu()
        examples[name] = (tensor.float() if tensor.is_floating_point() else tensor).numpy().copy()
        if (dtype := examples[name].dtype.name) not in DTYPES:
            raise InputError(f"the example {name} is {dtype}: give one of {', '.join(DTYPES)}")
        specs.append(InputSpec(name, tuple(tensor.shape), dtype, tensor.dim() > 0))
    if not any(len(spec.shape) == 4 for spec in specs) and any(map(_is_lone_image, specs)):
        specs = [replace(spec, batched=False) for spec in specs]

    def arrange(tensors: Sequence[Tensor]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        given = dict(zip(slots, tensors, strict=True))
        leaves = [given.get(index, leaf) for index, (_, leaf) in enumerate(pairs)]
        return pytree.tree_unflatten(leaves, structure)  # type: ignore[no-any-return]

    return Arguments(with_batch(specs, options), arrange, examples)


def _is_lone_image(spec: InputSpec) -> bool:
    """C x H x W, as torchvision's detectors take them in a list."""
    return len(spec.shape) == 3 and spec.shape[0] == 3 and min(spec.shape[1:]) > 3


def _input_name(path: Sequence[Any], positional: Sequence[str]) -> str:
    """The argument's name, then each index or key within it: `images_0`, `batch_mask`."""
    _, first, *rest = (str(step).strip("[].'") for step in path)
    if first.isdecimal():
        first = positional[int(first)] if int(first) < len(positional) else f"input_{first}"
    return "_".join(re.sub(r"\W", "_", key) for key in (first, *rest))


def _channels(module: nn.Module) -> int:
    """The first convolution's input channels, which tell a grey or multispectral model.

    Assumes RGB if any convolution takes 3 channels, or if the first takes more than 16.
    """
    stems = [m.in_channels for m in module.modules() if isinstance(m, nn.Conv2d)]
    return 3 if not stems or 3 in stems or stems[0] > 16 else stems[0]


def with_batch(inputs: Sequence[InputSpec], options: ModelOptions) -> tuple[InputSpec, ...]:
    """The batch is the first axis of the first image, and of each input that starts with that size.

    Its size is set to `--batch`, if that was given.
    """
    if len({spec.name for spec in inputs}) < len(inputs):
        raise InputError("each --input needs a name of its own")
    batched = sorted((spec for spec in inputs if spec.batched), key=lambda spec: not spec.is_image)
    if not batched and options.batch != 1:
        raise InputError("no input has a batch axis: leave out --batch")
    own = batched[0].shape[0] if batched else 1
    batch = {"dynamic": TRACED_DYNAMIC_BATCH, 1: own}.get(options.batch, options.batch)
    sized = tuple(
        replace(spec, shape=(int(batch), *spec.shape[1:]))
        if spec.batched and spec.shape[0] == own
        else replace(spec, batched=False)
        for spec in inputs
    )
    if (values := sum(math.prod(spec.shape) for spec in sized)) > MAX_INPUT_VALUES:
        raise InputError(
            f"an input of {values:,} values is past the limit of {MAX_INPUT_VALUES:,}: "
            "lower --size or --batch"
        )
    return sized


def batch_size(inputs: Sequence[InputSpec]) -> int:
    return next((spec.shape[0] for spec in inputs if spec.batched), 1)
