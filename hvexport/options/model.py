"""The options shared by every command that takes a model."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hvexport.options import parsers
from hvexport.options.declaration import (
    API_ONLY,
    NAMES,
    NUMBER,
    PATH,
    SWITCH,
    TEXT,
    WHOLE_NUMBER,
    Kind,
    Option,
    declared,
)
from hvexport.runtime.errors import InputError

OPSETS = range(18, 24)
TASK_NAMES = ("classification", "multilabel", "segmentation", "detection", "embedding", "tensor")
Metric = str | Callable[..., float]
PathName = str | os.PathLike[str]
Numbers = float | str | Sequence[float]

_SIZE = Kind(str, int | str | list[int], 'a side, or "HxW"')
_BATCH = Kind(str, int | str, 'a number or "dynamic"')
_ARGS = Kind(list[str], dict[str, Any], "a table")
_INPUTS = Kind(
    list[str], str | list[str] | dict[str, str | list[int]], 'a list such as ["mask=1x1x64x64"]'
)
_NUMBERS = Kind(str, float | str | list[float], "a list of numbers")
CODE_KIND = Kind(str, str, 'a name such as "metric.py:score"')
LABELS_KIND = Kind(str, str | list[str], "a path, or a list of names")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How to make, feed and describe a model. `None` means the model's own setting."""

    weights: Option[PathName | None, Path | None] = Option(
        None, PATH, "A checkpoint to load.", "FILE", parse=lambda path: Path(path).expanduser()
    )
    weights_key: Option[str | None, str | None] = Option(
        None, TEXT, "The checkpoint's entry to take, such as ema.", "KEY"
    )
    pretrained: Option[bool, bool] = Option(False, SWITCH, "Download the published weights.")
    untrained: Option[bool, bool] = Option(
        False, SWITCH, "Use seeded random weights, to measure latency only."
    )
    size: Option[int | str | Sequence[int] | None, tuple[int, int] | None] = Option(
        None,
        _SIZE,
        "The image size. By default, the model's own.",
        "N|HxW",
        parse=parsers.parse_size,
    )
    batch: Option[int | str, int | Literal["dynamic"]] = Option(
        1,
        _BATCH,
        "The batch size, or dynamic. By default, 1.",
        "N|dynamic",
        parse=parsers.parse_batch,
    )
    dynamic_size: Option[bool, bool] = Option(False, SWITCH, "Make height and width dynamic.")
    opset: Option[int, int] = Option(
        20, WHOLE_NUMBER, "The ONNX opset, from 18 to 23. By default, 20.", "N"
    )
    args: Option[Mapping[str, Any] | Sequence[str], dict[str, Any]] = Option(
        (),
        _ARGS,
        "Arguments for the model's constructor.",
        "KEY=VALUE",
        parse=parsers.parse_args,
        flag="--arg",
    )
    features: Option[bool, bool] = Option(
        False, SWITCH, "Export the stages' feature maps, for use as a backbone."
    )
    inputs: Option[Mapping[str, Any] | Sequence[Any], tuple[Any, ...]] = Option(
        (),
        _INPUTS,
        "Each input's shape and type, such as mask=1x1x64x64:bool.",
        "[NAME=]SHAPE[:TYPE]",
        parse=parsers.parse_inputs,
        flag="--input",
    )
    mean: Option[Numbers | None, tuple[float, ...] | None] = Option(
        None,
        _NUMBERS,
        "The mean to subtract from pixels scaled to 0..1.",
        "R,G,B",
        parse=parsers.parse_floats,
    )
    std: Option[Numbers | None, tuple[float, ...] | None] = Option(
        None, _NUMBERS, "The standard deviation to divide by.", "R,G,B", parse=parsers.parse_floats
    )
    crop: Option[float | None, float | None] = Option(
        None, NUMBER, "The fraction of each side that the crop keeps.", "SHARE", parse=float
    )
    crop_mode: Option[str | None, str | None] = Option(
        None, TEXT, "center, squash, border, letterbox or shorter.", "MODE"
    )
    fill: Option[Numbers | None, tuple[float, ...] | None] = Option(
        None,
        _NUMBERS,
        "The letterbox's colour, from 0 to 255. By default, 114.",
        "R,G,B",
        parse=parsers.parse_floats,
    )
    anchor: Option[str | None, str | None] = Option(
        None, TEXT, "Where the image lies in the letterbox.", "center|top-left"
    )
    max_side: Option[int | None, int | None] = Option(
        None, WHOLE_NUMBER, "With --crop-mode shorter, the limit on the longer side.", "N"
    )
    interpolation: Option[str | None, str | None] = Option(
        None, TEXT, "bicubic, bilinear, nearest and so on.", "MODE"
    )
    labels: Option[PathName | Sequence[str] | None, tuple[str, ...] | None] = Option(
        None,
        LABELS_KIND,
        "The class names, or a file with one per line.",
        "NAMES|FILE",
        parse=parsers.parse_labels,
    )
    task: Option[str | None, str | None] = Option(
        None,
        TEXT,
        f"One of {', '.join(TASK_NAMES)}. By default, from the model's source or its outputs.",
        "TASK",
        choices=lambda: TASK_NAMES,
    )
    task_args: Option[Mapping[str, Any] | Sequence[str], dict[str, Any]] = Option(
        (),
        _ARGS,
        "A setting of the task, such as ignore_index=0 or box_format=xyxy.",
        "KEY=VALUE",
        parse=parsers.parse_args,
        flag="--task-arg",
    )
    keep_outputs: Option[str | Sequence[str], tuple[str, ...]] = Option(
        (),
        NAMES,
        "Keep only this output, and drop the work behind the others. May be repeated.",
        "NAME",
        parse=parsers.parse_names,
        flag="--keep-output",
    )
    metric: Option[Metric | None, Metric | None] = Option(
        None,
        CODE_KIND,
        "Your own metric: a function of the outputs and the reference's outputs.",
        "FILE.py:FUNCTION",
    )
    example_args: Option[Sequence[Any] | None, tuple[Any, ...] | None] = Option(
        None,
        API_ONLY,
        "Positional arguments for forward, which may nest tensors in lists and dicts.",
        parse=parsers.parse_call_arguments,
    )
    example_kwargs: Option[Mapping[str, Any] | None, dict[str, Any] | None] = Option(
        None, API_ONLY, "Keyword arguments for forward, in the same way.", parse=dict
    )

    def __post_init__(self) -> None:
        if (self.weights is not None) + self.pretrained + self.untrained > 1:
            raise InputError("give only one of --weights, --pretrained and --untrained")
        if self.weights_key is not None and self.weights is None and not self.pretrained:
            raise InputError("--weights-key picks an entry of a checkpoint: give --weights too")
        if self.size and self.inputs:
            raise InputError("give --size or --input, not both: --input already sets the size")
        if self.has_examples and (self.size or self.inputs):
            raise InputError("the example arguments set the shapes: leave out size and inputs")
        if not (self.metric is None or isinstance(self.metric, str) or callable(self.metric)):
            raise InputError("the metric must be a function, or a name such as FILE.py:FUNCTION")
        if self.opset not in OPSETS:
            raise InputError(f"--opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {self.opset}")

    @property
    def has_examples(self) -> bool:
        return self.example_args is not None or self.example_kwargs is not None

    def of_model(self) -> ModelOptions:
        """Without the options that a subclass adds."""
        return ModelOptions(**{name: getattr(self, name) for name in declared(ModelOptions)})
