"""`export_onnx`: from a model to one verified, self-contained ONNX file."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import nn

from hvexport import targets
from hvexport.capture.opening import open_model
from hvexport.capture.source import Source
from hvexport.capture.trace import TRACING_SEED
from hvexport.graph.census import Census
from hvexport.jobs.blame import failure_text
from hvexport.jobs.frames import accept_frames, check_takes_frames, frame_trials
from hvexport.jobs.locate import first_divergence
from hvexport.jobs.metadata import PRODUCER
from hvexport.jobs.parity import CPU_TARGETS
from hvexport.jobs.portable import (
    GraphReport,
    Portable,
    make_portable,
    verify,
)
from hvexport.options import ModelOptions
from hvexport.runtime.dataset import Samples, SampleSource, open_samples
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.images import Preprocessing
from hvexport.runtime.progress import log
from hvexport.runtime.sessions import check_target
from hvexport.runtime.workspace import workspace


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


def export_onnx(
    model: str | Path | nn.Module,
    output: str | os.PathLike[str] | None = None,
    *,
    target: str | None = None,
    uint8_input: bool = False,
    val: "SampleSource | None" = None,
    **options: Any,
) -> Export:
    """Writes `model` as ONNX, once the file has matched it on ONNX Runtime and OpenVINO.

    `options` are the fields of `ModelOptions`. With a `target`, the file is for that one alone.
    It is verified on synthetic inputs, and on the images in `val`.
    Raises `InputError` or `CheckFailed`, and then leaves `output` as it was.
    """
    if target is not None:
        check_target(target)
    settings = model_options(options)
    if output is not None:
        _check_output(Path(output), model)
    with open_model(model, settings) as source:
        if uint8_input:
            check_takes_frames(source.preprocessing)
        path = _default_path(source, target, uint8_input) if output is None else Path(output)
        images = None if val is None else open_images(source, val)
        try:
            with workspace(path) as folder:
                draft, runtimes = folder / path.name, [target] if target else CPU_TARGETS
                portable = make_portable(source, file=draft, targets=runtimes, images=images)
                written, report = portable.model, portable.report
                if target or uint8_input:
                    written, report = _finished(portable, target, uint8_input, draft)
                draft.replace(path)
        except OSError as error:
            if f".{path.name}." in str(error.filename):
                error.filename = str(path)
            raise
    notes = portable.notes
    if images is not None:
        notes.append(f"verified on {len(images)} of the given images too")
    if not source.trained:
        notes.append(
            "untrained: the file is good for measuring speed, and its answers mean nothing"
        )
    if portable.captured.keeps_batch:
        notes.append("squeeze() with no axis keeps the batch axis here, at batch 1 too")
    if target in (None, "tensorrt"):
        notes.append("not built or run on TensorRT: `hvexport build --target tensorrt` builds it")
    inputs, outputs = (
        {v.name or "": f"{(v.dtype or ir.DataType.FLOAT).numpy()} {v.shape}" for v in values}
        for values in (written.graph.inputs, written.graph.outputs)
    )
    return Export(
        *(path, source.name, source.trained, target, written.opset_imports[""], inputs, outputs),
        *(source.preprocessing, source.labels, report, notes),
    )


def open_images(source: Source, images: SampleSource) -> Samples:
    """For verification alone, in which synthetic values can stand in for the other inputs."""
    others = source.sample(TRACING_SEED + 1, batch=1)
    return open_samples(images, source.inputs, source.preprocessing, source.labels, others)


def model_options(keywords: dict[str, Any], others: Sequence[str] = ()) -> ModelOptions:
    """`others` are the caller's own options, for suggesting the one that was meant."""
    known = [*(item.name for item in fields(ModelOptions)), *others]
    for name in keywords:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
            raise InputError(f"there is no option {name}: {hint}")
    return ModelOptions(**keywords)


def _check_output(path: Path, model: object) -> None:
    if path.is_dir() or path.suffix.lower() != ".onnx":
        raise InputError(f"-o names the file to write, which must end in .onnx, and not {path}")
    if isinstance(model, str | Path) and path.resolve() == Path(model).resolve():
        raise InputError(f"{path} is the model itself: choose another -o")


def default_stem(source: Source, target: str | None = None, uint8_input: bool = False) -> str:
    stem = re.sub(r"[^\w.-]+", "-", source.name.removeprefix("timm:").replace(".py:", "-"))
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
            if PRODUCER.encode() not in file.read(32):  # the producer's name opens an ONNX file
                raise InputError(f"{path} exists, and hvexport did not write it: give -o")
    return path


def _finished(
    portable: Portable, target: str | None, uint8_input: bool, file: Path
) -> tuple[ir.Model, GraphReport]:
    """Lowers the graph, gives it its camera input, and verifies it anew."""
    lowered, trials = portable.model.clone(), portable.trials
    if target is not None:
        log.info("lowering for %s", target)
        lowered = targets.lower(lowered, target)
    model, preprocessing = lowered.clone(), portable.source.preprocessing
    if uint8_input:
        assert preprocessing is not None
        accept_frames(model, preprocessing)
        trials = frame_trials(trials, preprocessing)
    runtimes = (target,) if target in CPU_TARGETS else CPU_TARGETS
    results = verify(model, trials, portable.budget, runtimes, file)
    if (failed := results[-1]).failure is not None:
        feeds, tolerance = portable.trials.held[0].feeds, portable.budget.fp32_error
        place = first_divergence(portable.model, lowered, feeds, tolerance, failed.target)
        stage = "uint8 input" if uint8_input and place is None else f"lowering for {target}"
        raise CheckFailed(f"stage {stage}: {failure_text(failed, place)}")
    errors = {result.target: result.error for result in results}
    return model, replace(
        portable.report, after=Census.of(model), errors=errors, verified_at=trials.shapes
    )
