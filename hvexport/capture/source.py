"""A model as the user named it, ready to run and to trace."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from hvexport.capture.source_io import describe_error, flatten_outputs, module_inputs, sample_inputs
from hvexport.capture.source_modules import Loaded, load_module
from hvexport.capture.source_onnx import load_onnx
from hvexport.options import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.images import Preprocessing
from hvexport.runtime.sessions import SessionError
from hvexport.runtime.tensors import Feeds, InputSpec
from hvexport.zoo.loading import check_finite


class ForwardError(InputError):
    """The module was made, and fails on its input."""


@dataclass(frozen=True)
class Source:
    """Exactly one of `module` and `onnx_path` is set.

    `module` takes `inputs` in order, and `flatten_outputs` turns its result into `outputs`.
    `preprocessing` is None where no input is an RGB or grey image. `classes` is None unless the
    first output is (batch, scores).
    """

    name: str
    module: nn.Module | None
    onnx_path: Path | None
    inputs: tuple[InputSpec, ...]
    outputs: tuple[str, ...]
    options: ModelOptions
    preprocessing: Preprocessing | None
    classes: int | None
    labels: tuple[str, ...] | None
    trained: bool
    notes: tuple[str, ...]
    run: Callable[[Feeds], Feeds]
    hash_weights: Callable[[], str]

    @cached_property
    def weights_hash(self) -> str:
        """SHA-256 of the weights' names and values, whatever file format they came in."""
        return self.hash_weights()

    def sample(
        self, seed: int, batch: int | None = None, size: tuple[int, int] | None = None
    ) -> Feeds:
        return sample_inputs(self.inputs, seed, batch, size)


@contextmanager
def open_source(model: str | Path | nn.Module, options: ModelOptions) -> Iterator[Source]:
    """On leaving, a module that was passed in, `sys.path` and `sys.modules` are as they were."""
    with ExitStack() as cleanup:
        if not isinstance(model, nn.Module) and str(model).lower().endswith(".onnx"):
            yield _onnx_source(Path(model), options)
        else:
            yield _module_source(load_module(model, options, cleanup), options)


def _module_source(loaded: Loaded, options: ModelOptions) -> Source:
    module = loaded.module
    inputs = module_inputs(module, options, loaded.preprocessing.size)

    def run(feeds: Feeds) -> Feeds:
        with torch.no_grad():
            # Copies, since a model may work on its input in place.
            result = module(*(torch.tensor(feeds[spec.name]) for spec in inputs))
        return {name: value.numpy().copy() for name, value in flatten_outputs(result).items()}

    try:
        example = sample_inputs(inputs, 0)
        if loaded.prepare:
            loaded.prepare(lambda: run(example))
        outputs = run(example)
    except InputError:
        raise
    except Exception as error:  # The user's code may raise anything.
        shapes = ", ".join("x".join(map(str, spec.shape)) for spec in inputs)
        works = None if options.inputs else _working_size(run, inputs)
        raise ForwardError(
            f"{loaded.name} fails in PyTorch on an input of {shapes}: {describe_error(error)}. "
            + (f"It runs with --size {works}" if works else loaded.size_hint)
        ) from error
    check_finite(module)
    if clash := outputs.keys() & {spec.name for spec in inputs}:
        raise InputError(f"{clash.pop()} names both an input and an output: rename it with --input")
    classes = _classes(outputs, inputs)
    return Source(
        name=loaded.name,
        module=module,
        onnx_path=None,
        inputs=inputs,
        outputs=tuple(outputs),
        options=_settled(options, inputs),
        preprocessing=_preprocessing(loaded.preprocessing, inputs, options),
        classes=classes,
        labels=_labels(loaded.labels, classes, options),
        trained=loaded.trained,
        notes=(loaded.note,),
        run=run,
        hash_weights=lambda: _hash_module(module),
    )


def _working_size(run: Callable[[Feeds], Feeds], inputs: Sequence[InputSpec]) -> str | None:
    """The first that the model accepts of some sizes near the one that failed, and usual ones."""
    height, width = inputs[0].shape[2:]
    nearby = [(-(-height // step) * step, -(-width // step) * step) for step in (32, 64, 224)]
    usual = [(side, side) for side in (224, 256, 384, 128, 64, 32, 28)]
    for size in dict.fromkeys(nearby + usual):
        if size != (height, width) and max(size) <= 1024:
            with suppress(Exception):
                run(sample_inputs(inputs, 0, size=size))
                return f"{size[0]}x{size[1]}"
    return None


def _onnx_source(path: Path, options: ModelOptions) -> Source:
    file = load_onnx(path, options)
    try:
        outputs = file.run(sample_inputs(file.inputs, 0))
    except SessionError as error:
        raise InputError(f"{path}: {error}. Give its size with --size or --input") from error
    classes = _classes(outputs, file.inputs)
    return Source(
        name=path.stem,
        module=None,
        onnx_path=path,
        inputs=file.inputs,
        outputs=tuple(outputs),
        options=_settled(options, file.inputs),
        preprocessing=_preprocessing(file.preprocessing, file.inputs, options),
        classes=classes,
        labels=_labels(file.labels, classes, options),
        trained=file.trained,
        notes=(f"the weights in {path.name}; the reference is that file on ONNX Runtime",),
        run=file.run,
        hash_weights=lambda: file.weights_hash,
    )


def _settled(options: ModelOptions, inputs: Sequence[InputSpec]) -> ModelOptions:
    """`--input` or an ONNX file may have set the batch."""
    return options if options.batch == "dynamic" else replace(options, batch=inputs[0].shape[0])


def _classes(outputs: Feeds, inputs: Sequence[InputSpec]) -> int | None:
    """Also where the outputs are found to be numbers, since nothing can be verified otherwise."""
    for name, value in outputs.items():
        if np.isnan(value).any():
            raise InputError(f"the model's own {name} holds NaN: check its weights and input size")
    first = next(iter(outputs.values()))
    batch = inputs[0].shape[0]
    squeezed = first.ndim == 1 and batch == 1
    if first.dtype.kind != "f" or not (squeezed or (first.ndim == 2 and len(first) == batch)):
        return None
    return int(first.shape[-1]) if first.shape[-1] > 1 else None


def _labels(
    own: tuple[str, ...] | None, classes: int | None, options: ModelOptions
) -> tuple[str, ...] | None:
    if options.labels and classes and len(options.labels) != classes:
        raise InputError(f"--labels has {len(options.labels)} names for {classes} classes")
    return options.labels or (own if own and len(own) == classes else None)


def _preprocessing(
    own: Preprocessing, inputs: Sequence[InputSpec], options: ModelOptions
) -> Preprocessing | None:
    names = ("mean", "std", "crop", "crop_mode", "interpolation")
    given: dict[str, Any] = {n: v for n in names if (v := getattr(options, n)) is not None}
    shape = inputs[0].shape
    if inputs[0].dtype == "uint8" and len(shape) == 4:
        shape = (shape[0], shape[3], shape[1], shape[2])
    if len(shape) != 4 or shape[1] not in (1, 3):
        if given:
            raise InputError(f"--{next(iter(given))} is for an RGB or grey input, not for {shape}")
        return None
    channels = shape[1]
    for name in ("mean", "std"):
        values = given.get(name, getattr(own, name))
        if name not in given and len(values) != channels:
            values = (round(math.fsum(values) / len(values), 3),)
        if len(values) not in (1, channels):
            raise InputError(f"--{name} has {len(values)} values for {channels} channels")
        given[name] = values * (channels // len(values))
    return replace(own, size=(shape[2], shape[3]), **given)


def _hash_module(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
