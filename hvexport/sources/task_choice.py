"""A source's task, and the class names and preprocessing that follow from it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hvexport.options.model import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.base import ModelDescription, Task
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tasks.registry import choose_task
from hvexport.runtime.tensor_spec import InputSpec
from hvexport.sources.user_code import import_metric

_PREPROCESSING_OPTIONS = (
    "mean", "std", "crop", "crop_mode", "interpolation", "fill", "anchor", "max_side",
)  # fmt: skip


@dataclass(frozen=True)
class StatedTask:
    """What a model's source says of its task."""

    name: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)


def source_task(
    model: ModelDescription, stated: StatedTask, options: ModelOptions, cleanup: ExitStack
) -> Task:
    """`--task` comes first, then what the source says, and then what the outputs show."""
    for name, value in model.outputs.items():
        if np.isnan(value).any():  # nothing could be verified
            raise InputError(f"the model's own {name} holds NaN: check its weights and input size")
    is_overridden = options.task not in (None, stated.name)
    # What the source says may be of an output that --keep-output drops.
    if is_overridden or (options.keep_outputs and not _fits(model, stated)):
        stated = StatedTask()
    settings = stated.settings | options.task_args
    task = choose_task(replace(model, settings=settings), options.task or stated.name)
    metric = options.metric
    return task.with_metric(import_metric(metric, cleanup) if isinstance(metric, str) else metric)


def _fits(model: ModelDescription, stated: StatedTask) -> bool:
    try:
        choose_task(replace(model, settings=stated.settings), stated.name)
    except InputError:
        return False
    return True


def class_names(
    own: tuple[str, ...] | None, task: Task, options: ModelOptions
) -> tuple[str, ...] | None:
    classes = task.label_count
    if options.labels and classes and len(options.labels) != classes:
        raise InputError(f"--labels has {len(options.labels)} names for {classes} classes")
    fits = own and (len(own) == classes or (classes is None and task.crop_mode))
    return options.labels or (own if fits else None)


def preprocessing_for(
    own: Preprocessing,
    inputs: Sequence[InputSpec],
    options: ModelOptions,
    crop_mode: str | None = None,
) -> Preprocessing | None:
    """The model's `own` preprocessing with the user's changes, or None if no input is an image.

    `crop_mode` replaces a centre crop that the user did not ask for.
    """
    given: dict[str, Any] = {
        name: value
        for name in _PREPROCESSING_OPTIONS
        if (value := getattr(options, name)) is not None
    }
    shape = inputs[0].shape if inputs[0].batched else (1, *inputs[0].shape)
    if inputs[0].dtype == "uint8" and len(shape) == 4:
        shape = (shape[0], shape[3], shape[1], shape[2])
    if len(shape) != 4 or shape[1] not in (1, 3):
        if given:
            flag = next(iter(given)).replace("_", "-")
            raise InputError(f"--{flag} is for an RGB or grey input, not for {shape}")
        return None
    channels = shape[1]
    for name in ("mean", "std"):
        values = given.get(name, getattr(own, name))
        if name not in given and len(values) != channels:
            values = (round(math.fsum(values) / len(values), 3),)
        if len(values) not in (1, channels):
            raise InputError(f"--{name} has {len(values)} values for {channels} channels")
        given[name] = values * (channels // len(values))
    if crop_mode and "crop" not in given:
        kept = crop_mode if own.crop_mode == "center" else own.crop_mode
        given = {"crop": 1.0, "crop_mode": kept} | given
    if not own.pads and given.keys() & {"fill", "anchor"} and options.crop_mode is None:
        given["crop_mode"] = "letterbox"
    return _checked(replace(own, size=(shape[2], shape[3]), **given), options)


def _checked(preprocessing: Preprocessing, options: ModelOptions) -> Preprocessing:
    if (options.fill or options.anchor) and not preprocessing.pads:
        raise InputError("--fill and --anchor are for padding: give --crop-mode letterbox")
    if options.max_side and not preprocessing.size_varies:
        raise InputError("--max-side is for resizing by the shorter side: give --crop-mode shorter")
    if preprocessing.size_varies and options.batch not in (1, "dynamic"):
        raise InputError(
            "resizing by the shorter side gives each image its own size, so they cannot share a "
            "batch: give --size and --crop-mode letterbox, or leave out --batch"
        )
    return preprocessing
