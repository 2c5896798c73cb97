"""A model as the user named it, ready to run and to trace."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from hvexport.options.model import ModelOptions
from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.contention import untimed_threads
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.base import ModelDescription, Task
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tensor_spec import Feeds, InputSpec, Run
from hvexport.sources.arguments import arguments_for, batch_size
from hvexport.sources.autocast import autocast_ignored
from hvexport.sources.checkpoints.loading import check_finite
from hvexport.sources.kinds import load_module
from hvexport.sources.loaded import Loaded
from hvexport.sources.onnx_file import load_onnx
from hvexport.sources.outputs import flatten_outputs, kept_outputs
from hvexport.sources.sampling import Sampler
from hvexport.sources.task_choice import StatedTask, class_names, preprocessing_for, source_task
from hvexport.sources.threads import torch_threads
from hvexport.sources.user_errors import describe_error

Forward = Callable[[Sequence[torch.Tensor]], dict[str, torch.Tensor]]


class ForwardError(InputError):
    """The module was created, but its `forward` fails on the input."""


@dataclass(frozen=True)
class Source:
    """Exactly one of `module` and `onnx_path` is set.

    `forward` calls the module on one tensor for each of `inputs`, and names its results as in
    `outputs`. `preprocessing` is None where no input is an RGB or grey image.
    """

    name: str
    module: nn.Module | None
    onnx_path: Path | None
    inputs: tuple[InputSpec, ...]
    outputs: tuple[str, ...]
    options: ModelOptions
    preprocessing: Preprocessing | None
    task: Task
    labels: tuple[str, ...] | None
    trained: bool
    notes: tuple[str, ...]
    run: Callable[[Feeds], Feeds]
    hash_weights: Callable[[], str]
    sampler: Sampler
    forward: Forward | None = None

    @cached_property
    def weights_hash(self) -> str:
        """SHA-256 of the weights' names and values, whatever file format they came in."""
        return self.hash_weights()

    def sample(
        self, seed: int, batch: int | None = None, size: tuple[int, int] | None = None
    ) -> Feeds:
        return self.sampler.noise(seed, batch, size)

    def traceable(self) -> tuple[nn.Module, Forward]:
        assert self.module is not None and self.forward is not None
        return self.module, self.forward

    @property
    def batch(self) -> int:
        """The size of the batch axis, or 1 where that is dynamic or there is none."""
        return self.options.batch if isinstance(self.options.batch, int) else 1


@contextmanager
def open_source(model: str | Path | nn.Module, options: ModelOptions) -> Iterator[Source]:
    """On leaving, a module that was passed in, `sys.path` and `sys.modules` are as they were."""
    with ExitStack() as cleanup:
        if not isinstance(model, nn.Module) and str(model).lower().endswith(".onnx"):
            yield _onnx_source(Path(model), options, cleanup)
        else:
            yield _module_source(load_module(model, options, cleanup), options, cleanup)


def _module_source(loaded: Loaded, options: ModelOptions, cleanup: ExitStack) -> Source:
    module, notes = loaded.module, [loaded.note]
    arguments = arguments_for(module, options, loaded.preprocessing.size)
    inputs, sampler = arguments.inputs, Sampler(arguments.inputs, arguments.examples)
    preprocessing = preprocessing_for(loaded.preprocessing, inputs, options)

    def forward(tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        args, kwargs = arguments.arrange(tensors)
        with autocast_ignored(notes):
            return kept_outputs(flatten_outputs(module(*args, **kwargs)), options.keep_outputs)

    def run(feeds: Feeds) -> Feeds:
        with torch.no_grad():
            # Copies, since a model may work on its input in place.
            result = forward([torch.tensor(feeds[spec.name]) for spec in inputs])
        return {name: value.numpy().copy() for name, value in result.items()}

    with torch_threads(untimed_threads()):
        try:
            if loaded.prepare:
                loaded.prepare(lambda: run(sampler.noise(0)))
            sampler, outputs = _first_run(run, sampler, preprocessing)
        except InputError:
            raise
        except Exception as error:  # The user's code may raise anything.
            shapes = ", ".join("x".join(map(str, spec.shape)) for spec in inputs)
            works = None if options.inputs or arguments.examples else _working_size(run, sampler)
            raise ForwardError(
                f"{loaded.name} fails in PyTorch on an input of {shapes}: {describe_error(error)}. "
                + (f"It runs with --size {works}" if works else loaded.size_hint)
            ) from error
        check_finite(module)
        labels = options.labels or loaded.labels
        described = _described(outputs, run, sampler, labels, loaded.is_classifier, notes)
        is_embedding = loaded.is_headless and bool(described.widths)
        stated = StatedTask(
            loaded.task or ("embedding" if is_embedding else None), loaded.task_settings
        )
        task = source_task(described, stated, options, cleanup)
    if loaded.task is None:  # a source that names its task brings the preprocessing for it too
        preprocessing = preprocessing_for(loaded.preprocessing, inputs, options, task.crop_mode)
    if clash := outputs.keys() & {spec.name for spec in inputs}:
        raise InputError(f"{clash.pop()} names both an input and an output: rename it with --input")
    return Source(
        name=loaded.name,
        module=module,
        onnx_path=None,
        inputs=inputs,
        outputs=tuple(outputs),
        options=_with_actual_batch(options, inputs),
        preprocessing=preprocessing,
        task=task,
        labels=class_names(loaded.labels, task, options),
        trained=loaded.trained,
        notes=tuple(dict.fromkeys(notes)),
        run=run,
        hash_weights=lambda: _hash_module(module),
        sampler=sampler,
        forward=forward,
    )


def _first_run(
    run: Run, sampler: Sampler, preprocessing: Preprocessing | None
) -> tuple[Sampler, Feeds]:
    """A model that checks its input's range gets only values that the preprocessing can give."""
    try:
        return sampler, run(sampler.noise(0))
    except AssertionError, ValueError:
        if preprocessing is None or sampler.inputs[0].dtype == "uint8":
            raise
    bounded = replace(sampler, bounds=preprocessing.bounds)
    return bounded, run(bounded.noise(0))


def _working_size(run: Run, sampler: Sampler) -> str | None:
    """A size that the model accepts. Tries sizes near the one that failed, then common ones."""
    height, width = sampler.inputs[0].shape[2:]
    nearby = [(-(-height // step) * step, -(-width // step) * step) for step in (32, 64, 224)]
    usual = [(side, side) for side in (224, 256, 384, 128, 64, 32, 28)]
    for size in dict.fromkeys(nearby + usual):
        if size != (height, width) and max(size) <= 1024:
            with suppress(Exception):
                run(sampler.noise(0, size=size))
                return f"{size[0]}x{size[1]}"
    return None


def _onnx_source(path: Path, options: ModelOptions, cleanup: ExitStack) -> Source:
    file = load_onnx(path, options)
    sampler = Sampler(file.inputs)
    notes = [f"the weights in {path.name}; the reference is that file on ONNX Runtime"]
    try:
        outputs = file.run(sampler.noise(0))
        labels = options.labels or file.labels
        described = _described(outputs, file.run, sampler, labels, False, notes)
        task = source_task(described, file.task, options, cleanup)
    except SessionError as error:
        raise InputError(f"{path}: {error}. Give its size with --size or --input") from error
    if file.preprocessing.size_varies and not (options.dynamic_size or options.crop_mode):
        raise InputError(
            f"{path} resizes images by their shorter side: give --dynamic-size, or a fixed --size "
            "with --crop-mode squash or letterbox"
        )
    crop_mode = None if file.task.name == task.name else task.crop_mode
    return Source(
        name=path.stem,
        module=None,
        onnx_path=path,
        inputs=file.inputs,
        outputs=tuple(outputs),
        options=_with_actual_batch(options, file.inputs),
        preprocessing=preprocessing_for(file.preprocessing, file.inputs, options, crop_mode),
        task=task,
        labels=class_names(file.labels, task, options),
        trained=file.trained,
        notes=tuple(notes),
        run=file.run,
        hash_weights=lambda: file.weights_hash,
        sampler=sampler,
    )


def _with_actual_batch(options: ModelOptions, inputs: Sequence[InputSpec]) -> ModelOptions:
    """`--input` or an ONNX file may have set the batch."""
    return options if options.batch == "dynamic" else replace(options, batch=batch_size(inputs))


def _described(
    outputs: Feeds,
    run: Run,
    sampler: Sampler,
    labels: Sequence[str] | None,
    is_classifier: bool,
    notes: list[str],
) -> ModelDescription:
    def run_another(seed: int) -> Feeds:
        return run(sampler.noise(seed))

    batch = batch_size(sampler.inputs)
    return ModelDescription(outputs, run_another, batch, labels or (), is_classifier, notes)


def _hash_module(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
