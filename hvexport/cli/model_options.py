"""The MODEL argument and the MODEL OPTIONS, for every command that takes a model."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from hvexport.cli import completion

Result = TypeVar("Result")

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A name from `hvexport list`, timm:NAME, FILE.py:FACTORY, package.module:FACTORY "
        "or FILE.onnx.",
        autocompletion=completion.models,
    ),
]

# Field of ModelOptions -> its flag, type, placeholder and help. ModelOptions parses the values.
_OPTIONS: dict[str, tuple[str, Any, str | None, str]] = {
    "weights": ("--weights", Path, "FILE", "A checkpoint to load."),
    "weights_key": ("--weights-key", str, "KEY", "The checkpoint's entry to take, such as ema."),
    "pretrained": ("--pretrained", bool, None, "Download the published weights."),
    "untrained": ("--untrained", bool, None, "Seeded weights, good for latency only."),
    "size": ("--size", str, "N|HxW", "The image size. By default, the model's own."),
    "batch": ("--batch", str, "N|dynamic", "The batch size. By default, 1."),
    "dynamic_size": ("--dynamic-size", bool, None, "Leave height and width free."),
    "opset": ("--opset", int, "N", "The ONNX opset, from 18 to 23. By default, 20."),
    "args": ("--arg", list[str], "KEY=VALUE", "An argument for the model's constructor."),
    "features": ("--features", bool, None, "Export the stage maps, for use as a backbone."),
    "inputs": ("--input", list[str], "[NAME=]SHAPE[:TYPE]", "An input, such as mask=1x1x64x64."),
    "mean": ("--mean", str, "R,G,B", "The mean to subtract from pixels of 0..1."),
    "std": ("--std", str, "R,G,B", "The deviation to divide by."),
    "crop": ("--crop", float, "SHARE", "The share of a side that the crop keeps."),
    "crop_mode": ("--crop-mode", str, "MODE", "center, squash or border."),
    "interpolation": ("--interpolation", str, "MODE", "bicubic, bilinear, nearest and so on."),
    "labels": ("--labels", str, "FILE", "The class names, one a line."),
}


def given(**values: Any) -> dict[str, Any]:
    """The options that the user set."""
    return {k: v for k, v in values.items() if v is not None and v is not False and v != []}


def with_model_options(command: Callable[..., Result]) -> Callable[..., Result]:
    """Puts the MODEL OPTIONS in place of `command`'s parameter `options`.

    That parameter is given a dict of the ones that the user set: keywords for `ModelOptions`.
    """

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> Result:
        options = given(**{name: arguments.pop(name) for name in _OPTIONS})
        return command(**arguments, options=options)

    keyword = inspect.Parameter.KEYWORD_ONLY
    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [
        parameter.replace(kind=keyword) for parameter in own if parameter.name != "options"
    ]
    for name, (flag, kind, placeholder, text) in _OPTIONS.items():
        option = typer.Option(flag, metavar=placeholder, help=text)
        hint, default = (bool, False) if kind is bool else (kind | None, None)
        parameters.append(
            inspect.Parameter(name, keyword, default=default, annotation=Annotated[hint, option])
        )
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper
