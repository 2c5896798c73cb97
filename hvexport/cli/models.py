"""The commands that take a model: `onnx` and `build`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import hvexport
from hvexport.cli.flags import flags_of
from hvexport.options.build import BuildOptions
from hvexport.options.export import ExportOptions
from hvexport.runtime.console import Outcome
from hvexport.zoo.catalog import CATALOG

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A name from `hvexport list`, timm:NAME, hf:NAME, FILE.py:FACTORY, "
        "package.module:FACTORY or FILE.onnx.",
        autocompletion=lambda: list(CATALOG),
    ),
]


def _output(metavar: str) -> Any:
    return typer.Option("--output", "-o", metavar=metavar, help="By default, the model's name.")


@flags_of(ExportOptions)
def onnx(
    model: ModelArgument,
    given: dict[str, Any],
    output: Annotated[Path | None, _output("FILE.onnx")] = None,
) -> Outcome:
    """Export a model to one verified ONNX file."""
    result = hvexport.export_onnx(model, output, **given)
    return Outcome(result, [str(result)])


@flags_of(BuildOptions)
def build(
    model: ModelArgument,
    given: dict[str, Any],
    output: Annotated[Path | None, _output("BUNDLE")] = None,
) -> Outcome:
    """Build the fastest files within the accuracy budget, and write them as a bundle.

    MODEL may also be a RECIPE.toml, which any options given here override.
    """
    result = hvexport.build(model, output, **given)
    return Outcome(result, result.parts())
