"""`hvexport build`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from hvexport.cli import completion
from hvexport.cli.model_options import Model, given, with_model_options
from hvexport.runtime.console import Outcome


def _option(
    metavar: str, text: str, *flags: str, values: Callable[[], list[str]] | None = None
) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text, autocompletion=values)


Texts = list[str] | None
Share = float | None


@with_model_options
def build(
    model: Model,
    options: dict[str, Any],
    output: Annotated[
        Path | None, _option("BUNDLE", "By default, the model's name.", "--output", "-o")
    ] = None,
    targets: Annotated[
        Texts,
        _option(
            "T",
            "onnxruntime, openvino or tensorrt. By default, the first two.",
            "--target",
            values=completion.targets,
        ),
    ] = None,
    precision: Annotated[
        Texts,
        _option("P", "auto (the default), fp32, fp16, bf16 or int8.", values=completion.precisions),
    ] = None,
    calibration: Annotated[
        Path | None, _option("IMAGES|TABLE.json", "Photos, tensors or a table for INT8.")
    ] = None,
    val: Annotated[
        Path | None, _option("IMAGES", "Photos to judge on. By default, some are held back.")
    ] = None,
    threads: Annotated[int | None, _option("N", "To tune for. By default, all cores.")] = None,
    effort: Annotated[str | None, _option("normal|high", "How long to rank and time.")] = None,
    ranges: Annotated[
        str | None, _option("METHOD", "error (the default), minmax, percentile or entropy.")
    ] = None,
    this_cpu_only: Annotated[
        bool, typer.Option("--this-cpu-only", help="Let INT8 rely on this CPU's VNNI.")
    ] = False,
    exact_activations: Annotated[
        bool, typer.Option("--exact-activations", help="Keep GELU and SiLU as they are in INT8.")
    ] = False,
    uint8_input: Annotated[
        bool, typer.Option("--uint8-input", help="Take uint8 NHWC frames, and normalise them.")
    ] = False,
    fp32_error: Annotated[Share, _option("E", "Relative error allowed in FP32: 1e-4.")] = None,
    half_error: Annotated[Share, _option("E", "The same in FP16 and bf16: 0.05.")] = None,
    int8_error: Annotated[Share, _option("E", "The same in INT8: 0.2.")] = None,
    min_agreement: Annotated[Share, _option("SHARE", "Top-1 agreement needed: 0.97.")] = None,
    max_top1_loss: Annotated[Share, _option("SHARE", "Top-1 loss allowed: 0.01.")] = None,
    max_batch: Annotated[int | None, _option("N", "TensorRT: the largest batch: 16.")] = None,
    shapes: Annotated[
        Texts, _option("NAME=MIN,USUAL,MAX", "TensorRT: the range of a dynamic input's shape.")
    ] = None,
    workspace_mb: Annotated[int | None, _option("MB", "TensorRT: the workspace limit.")] = None,
    compute_capability: Annotated[
        Texts, _option("X.Y", "TensorRT-RTX: a GPU to build for.")
    ] = None,
    timing_cache: Annotated[str | None, _option("FILE", "TensorRT: a cache to reuse.")] = None,
    replay: Annotated[
        Path | None, _option("BUNDLE|BASELINE", "Take its tuning choices instead of timing.")
    ] = None,
) -> Outcome:
    """Build the fastest files within the accuracy budget, and write them as a bundle.

    MODEL may also be a RECIPE.toml, which any options given here override.
    """
    from hvexport.jobs import build as job
    from hvexport.jobs.build_options import engine_shapes
    from hvexport.jobs.recipe import apply_recipe

    budget = given(
        fp32_error=fp32_error,
        half_error=half_error,
        int8_error=int8_error,
        min_agreement=min_agreement,
        max_top1_loss=max_top1_loss,
    )
    engine = given(
        max_batch=max_batch,
        shapes=shapes and engine_shapes(shapes),
        workspace_mb=workspace_mb,
        compute_capabilities=compute_capability,
    )
    settings = given(
        targets=targets,
        precision=precision and ",".join(precision),
        calibration=calibration,
        val=val,
        threads=threads,
        effort=effort,
        ranges=ranges,
        this_cpu_only=this_cpu_only,
        exact_activations=exact_activations,
        uint8_input=uint8_input,
        budget=budget or None,
        engine=engine or None,
        timing_cache=timing_cache,
        tuning=replay and _recorded_tuning(replay),
    )
    source, destination, keywords = apply_recipe(model, output, settings | options)
    result = job.build(source, destination, **keywords)
    return Outcome(result, str(result))


def _recorded_tuning(path: Path) -> dict[str, dict[str, Any]]:
    from hvexport.jobs.baseline import read_baseline
    from hvexport.runtime.bundle import Bundle

    if path.name.endswith(".baseline.json"):
        return read_baseline(path).tuning
    return {item.key: item.tuning for item in Bundle(path).manifest.kept}
