"""Writing `model.onnx`, and describing a build for `bundle.json`."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from hvexport.build.benchmark import Timings
from hvexport.build.datasets import Datasets
from hvexport.build.staging import Staging
from hvexport.export.parity import check
from hvexport.export.portable import Portable
from hvexport.export.trials import Trials
from hvexport.graph.files import file_bytes
from hvexport.options.build import BuildOptions
from hvexport.runtime.backends.registry import REFERENCE_RUNTIME
from hvexport.runtime.bundle.folder import PORTABLE
from hvexport.runtime.bundle.manifest import (
    Candidate,
    Manifest,
    ReferenceRow,
    RewriteReport,
    SourceRecord,
)
from hvexport.runtime.errors import CheckFailed
from hvexport.runtime.machine import this_machine
from hvexport.runtime.records import to_json
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.comparison import reference_metrics
from hvexport.runtime.tasks.registry import task_record
from hvexport.runtime.tensor_spec import TensorSpec


def save_portable(model: ir.Model, trials: Trials, budget: Budget, staging: Staging) -> ir.Model:
    file = staging.path(PORTABLE)
    file.write_bytes(file_bytes(model))
    if failure := check(REFERENCE_RUNTIME, file, trials, budget).failure:
        raise CheckFailed(f"{PORTABLE}, as saved, is wrong: {failure}")
    return model


def describe_build(
    portable: Portable,
    datasets: Datasets,
    options: BuildOptions,
    model: ir.Model,
    candidates: list[Candidate],
    timings: Timings,
    stage_notes: list[str],
) -> Manifest:
    source, report = portable.source, portable.report
    candidates = [replace(item, latency=timings.candidates.get(item.key)) for item in candidates]
    # Bundles get shared, so they store the checkpoint's file name and not its local path.
    weights = source.options.weights
    private: dict[str, Any] = dict.fromkeys(("labels", "metric", "example_args", "example_kwargs"))
    given = to_json(replace(source.options, args={}, **private)) | {
        "weights": weights and weights.name,
        "args": {key: _shown(value) for key, value in source.options.args.items()},
    }
    metrics = reference_metrics(item.accuracy for item in candidates)
    reference = ReferenceRow(latency=timings.source, metrics=metrics)
    if source.module is None:
        reference.name = source.name
    else:
        reference.size_bytes = sum(p.numel() * p.element_size() for p in source.module.parameters())
    notes = portable.notes
    notes += [f"the rewrite {name} was left out: {why}" for name, why in report.skipped.items()]
    if source.preprocessing:
        notes.append(f"images: {source.preprocessing}")
    if not source.trained:
        notes.append("untrained: the latencies are valid, but the outputs are meaningless")
    if any(item.checked == "unchecked" for item in candidates):
        notes.append("accuracy is unchecked: give --val, or run `hvexport verify --val`")
    for item in candidates:
        ran_in = item.facts.get("float_precision", item.precision)
        if item.precision in ("fp16", "bf16") and ran_in != item.precision:
            notes.append(f"{item.key}: this processor ran it in {ran_in}; verify on the device")
    if options.this_cpu_only:
        notes.append("INT8 is for this CPU only: on AVX2 without VNNI it may saturate")
    return Manifest(
        SourceRecord(source.name, source.trained, source.weights_hash, given),
        [
            replace(_spec(value), batched=spec.batched)
            for value, spec in zip(model.graph.inputs, source.inputs, strict=True)
        ],
        [_spec(value) for value in model.graph.outputs],
        this_machine(),
        options.threads,
        source.preprocessing,
        datasets.class_names(source),
        source.task.with_defaults(options.budget),
        RewriteReport(
            report.rewrites,
            *(report.before.nodes, report.after.nodes),
            *(report.before.transposes, report.after.transposes),
        ),
        reference,
        candidates,
        notes=list(dict.fromkeys([*notes, *stage_notes, *timings.notes])),
        task_record=task_record(source.task),
        busy=timings.busy,
    )


def _shown(value: object) -> str:
    """Shows only numbers and flags, since a string or an object may hold a path or a token."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return repr(value) if isinstance(value, int | float | None) else "<not stored>"


def _spec(value: ir.Value) -> TensorSpec[int | str]:
    shape = [dim if isinstance(dim, int) else str(dim.value or "?") for dim in value.shape or ()]
    return TensorSpec(
        value.name or "", tuple(shape), str((value.dtype or ir.DataType.FLOAT).numpy())
    )
