"""`hvexport onnx`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hvexport.cli import completion
from hvexport.cli.model_options import Model, with_model_options
from hvexport.runtime.console import Outcome


@with_model_options
def onnx(
    model: Model,
    options: dict[str, Any],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.onnx", help="By default, the model's name."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="T",
            help="Lower for onnxruntime, openvino or tensorrt alone.",
            autocompletion=completion.targets,
        ),
    ] = None,
    uint8_input: Annotated[
        bool, typer.Option("--uint8-input", help="Take uint8 NHWC frames, and normalise them.")
    ] = False,
    val: Annotated[
        Path | None, typer.Option(metavar="IMAGES", help="Verify on these images too.")
    ] = None,
) -> Outcome:
    """Export a model to one verified ONNX file."""
    from hvexport.jobs.export import export_onnx

    result = export_onnx(model, output, target=target, uint8_input=uint8_input, val=val, **options)
    return Outcome(result, str(result))
