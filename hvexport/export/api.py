"""`export_onnx`: from a model to one verified, self-contained ONNX file."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from hvexport.capture.trace import TRACING_SEED
from hvexport.data.dataset import Samples, SampleSource, open_samples
from hvexport.export.bisection import failure_text
from hvexport.export.frames import InputFormat
from hvexport.export.locate import first_divergence
from hvexport.export.metadata import PRODUCER
from hvexport.export.portable import (
    GraphReport,
    Portable,
    make_portable,
    verify,
)
from hvexport.export.stages import Stage, Stages
from hvexport.export.workspace import workspace
from hvexport.graph.statistics import GraphStatistics
from hvexport.options.declaration import options_from
from hvexport.options.export import ExportOptions
from hvexport.options.keywords import ModelName, Output, keywords_of
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.progress import log
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.sources.opening import open_model
from hvexport.sources.source import Source
from hvexport.targets.base import Target
from hvexport.targets.registry import PORTABLE_RUNTIMES, TARGETS, verifying_runtimes

_LOADING, _EXPORTING = Stage("Loading the model", 1), Stage("Exporting to ONNX", 4)
_ADAPTING = Stage("Adapting the graph to the target and the input format", 2)


@dataclass(frozen=True)
class Export:
    """What was written and what was checked. It also serves as the file's path."""

    path: Path
    model: str
    trained: bool
    target: str | None
    opset: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    preprocessing: Preprocessing | None
    labels: tuple[str, ...] | None
    task: str
    graph: GraphReport
    notes: list[str]

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        graph = self.graph
        before, after = graph.before, graph.after
        rows = [("model", self.model + ("" if self.trained else " (untrained)"))]
        rows += [("input", f"{name}: {kind}") for name, kind in self.inputs.items()]
        rows += [("output", f"{name}: {kind}") for name, kind in self.outputs.items()]
        rows.append(("task", self.task))
        rows += [("images", str(self.preprocessing))] if self.preprocessing else []
        if self.labels:
            more = f" and {len(self.labels) - 5} more" * (len(self.labels) > 5)
            rows.append(("classes", ", ".join(self.labels[:5]) + more))
        rows += [("rewrite", f"{s.name}: {s.count} {s.effect}") for s in graph.rewrites if s.count]
        rows += [("left out", f"{name}, at fault: {why}") for name, why in graph.skipped.items()]
        rows += [
            ("nodes", f"{before.nodes} -> {after.nodes}"),
            ("transposes", f"{before.transposes} -> {after.transposes}"),
            ("highest rank", f"{before.rank} -> {after.rank}"),
            ("verified at", "; ".join(graph.verified_at)),
            ("error", ", ".join(f"{e:.1e} on {target}" for target, e in graph.errors.items())),
            *(("note", note) for note in self.notes),
            ("wrote", f"{self.path} (opset {self.opset})"),
        ]
        return "\n".join(f"{heading:<13}{text}" for heading, text in rows)


@keywords_of(ExportOptions)
def export_onnx(model: ModelName, output: Output, given: dict[str, Any]) -> Export:
    """Writes `model` as ONNX, once the file has matched it on ONNX Runtime and OpenVINO.

    `model` is an `nn.Module`, or a name as on the command line. With a `target`, the file is for
    that target only. Raises `InputError` or `CheckFailed`, and then leaves `output` as it was.
    """
    options = options_from(ExportOptions, given)
    target, uint8_input = options.target, options.uint8_input
    targets = [TARGETS[target]] if target else list(TARGETS.values())
    if output is not None:
        _check_output(Path(output), model)
    stages = Stages(_LOADING, _EXPORTING, *[_ADAPTING] * bool(target or uint8_input))
    with stages, open_model(model, options.of_model()) as source:
        input_format = InputFormat.of(source, uint8_input)
        path = _default_path(source, target, uint8_input) if output is None else Path(output)
        images = None if options.val is None else _open_images(source, options.val)
        try:
            with workspace(path) as folder:
                stages.begin(_EXPORTING)
                file = folder / path.name
                portable = make_portable(source, None, file, verifying_runtimes(targets), images)
                written, report = portable.model, portable.report
                if target or uint8_input:
                    stages.begin(_ADAPTING)
                    lowering = targets[0] if target else None
                    written, report = _specialised(portable, lowering, input_format, file)
                file.replace(path)
        except OSError as error:
            if f".{path.name}." in str(error.filename):
                error.filename = str(path)
            raise
    notes = portable.notes
    if images is not None:
        notes.append(f"verified on {len(images)} of the given images too")
    if not source.trained:
        notes.append(
            "untrained: the file is good for measuring speed, but its outputs are meaningless"
        )
    if portable.captured.has_bare_squeeze:
        notes.append("squeeze() with no axis keeps the batch axis here, at batch 1 too")
    notes += [own.export_note for own in targets if own.export_note]
    inputs, outputs = (
        {v.name or "": f"{(v.dtype or ir.DataType.FLOAT).numpy()} {v.shape}" for v in values}
        for values in (written.graph.inputs, written.graph.outputs)
    )
    return Export(
        *(path, source.name, source.trained, target, written.opset_imports[""], inputs, outputs),
        *(source.preprocessing, source.labels, str(source.task), report, notes),
    )


def _open_images(source: Source, images: SampleSource) -> Samples:
    """The images are only used to verify, so the model's other inputs can be synthetic."""
    others = source.sample(TRACING_SEED + 1, batch=1)
    return open_samples(images, source.inputs, source.preprocessing, source.labels, others)


def _check_output(path: Path, model: object) -> None:
    if path.is_dir() or path.suffix.lower() != ".onnx":
        raise InputError(f"-o names the file to write, which must end in .onnx, and not {path}")
    if isinstance(model, str | Path) and path.resolve() == Path(model).resolve():
        raise InputError(f"{path} is the model itself: choose another -o")


def default_stem(source: Source, target: str | None = None, uint8_input: bool = False) -> str:
    stem = re.sub(r"[^\w.-]+", "-", re.sub("^(timm|hf):", "", source.name).replace(".py:", "-"))
    tags = {
        "features": source.options.features,
        "untrained": not source.trained and "untrained" not in stem,
        "uint8": uint8_input,
        str(target): target is not None,
        PRODUCER: source.onnx_path is not None,
    }
    return "-".join([stem, *(tag for tag, applies in tags.items() if applies)])


def _default_path(source: Source, target: str | None, uint8_input: bool) -> Path:
    path = Path(f"{default_stem(source, target, uint8_input)}.onnx")
    if path.exists():
        with path.open("rb") as file:
            if PRODUCER.encode() not in file.read(32):  # ONNX files start with the producer
                raise InputError(f"{path} exists, and hvexport did not write it: give -o")
    return path


def _specialised(
    portable: Portable, target: Target | None, input_format: InputFormat, file: Path
) -> tuple[ir.Model, GraphReport]:
    """Lowers the graph for the target, adds any uint8 input, and verifies it again."""
    lowered, trials = portable.model.clone(), input_format.trials(portable.trials)
    if target is not None:
        log.info("lowering for %s", target.name)
        target.lower(lowered, target.default_config("fp32"), {})
    model, runtimes = (
        input_format.model(lowered),
        target.verified_on if target else PORTABLE_RUNTIMES,
    )
    results = verify(model, trials, portable.budget, runtimes, file)
    if (failed := results[-1]).failure is not None:
        feeds, tolerance = portable.trials.held[0].feeds, portable.budget.fp32_error
        location = first_divergence(portable.model, lowered, feeds, tolerance, failed.target)
        in_lowering = target and (location is not None or input_format.frames is None)
        stage = f"lowering for {target.name}" if target and in_lowering else "uint8 input"
        raise CheckFailed(f"stage {stage}: {failure_text(failed, location)}")
    errors, after = {result.target: result.error for result in results}, GraphStatistics.of(model)
    return model, replace(portable.report, after=after, errors=errors, verified_at=trials.shapes)
