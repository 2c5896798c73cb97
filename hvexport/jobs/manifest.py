"""The part of a bundle that does not depend on which candidate wins."""

from dataclasses import replace

import onnx_ir as ir

from hvexport.graph.files import file_bytes
from hvexport.jobs.frames import accept_frames
from hvexport.jobs.parity import check
from hvexport.jobs.variants import Workshop
from hvexport.jobs.verdicts import Judge
from hvexport.runtime.bundle import PORTABLE
from hvexport.runtime.errors import CheckFailed
from hvexport.runtime.machine import this_machine
from hvexport.runtime.manifest import (
    Candidate,
    Manifest,
    ReferenceRow,
    RewriteReport,
    SourceRecord,
    TensorSpec,
)
from hvexport.runtime.records import to_json
from hvexport.runtime.staging import Staging


def save_portable(workshop: Workshop, judge: Judge, staging: Staging) -> ir.Model:
    model, preprocessing = workshop.portable.model, workshop.portable.source.preprocessing
    if workshop.options.uint8_input and preprocessing:
        model = model.clone()
        accept_frames(model, preprocessing)
    file = staging.path(PORTABLE)
    file.write_bytes(file_bytes(model))
    if failure := check("onnxruntime", file, judge.trials, workshop.options.budget).failure:
        raise CheckFailed(f"{PORTABLE}, as saved, is wrong: {failure}")
    return model


def describe_build(workshop: Workshop, model: ir.Model, candidates: list[Candidate]) -> Manifest:
    source, report, options = workshop.portable.source, workshop.portable.report, workshop.options
    # Only the checkpoint's name: a bundle gets passed around, and says nothing of this machine.
    weights = source.options.weights
    given = to_json(
        replace(source.options, labels=None, args={}, example_args=None, example_kwargs=None)
    ) | {
        "weights": weights and weights.name,
        "args": {key: _shown(value) for key, value in source.options.args.items()},
    }
    accuracies = [item.accuracy for item in candidates if item.accuracy]
    reference = ReferenceRow(top1=next((a.reference_top1 for a in accuracies), None))
    if source.module is None:
        reference.name = source.name
    else:
        reference.size_bytes = sum(p.numel() * p.element_size() for p in source.module.parameters())
    notes = [*workshop.portable.notes, *workshop.evidence.notes]
    notes += [f"the rewrite {name} was left out: {why}" for name, why in report.skipped.items()]
    if source.preprocessing:
        notes.append(f"images: {source.preprocessing}")
    if not source.trained:
        notes.append("untrained: the latencies hold, and the answers mean nothing")
    if any(item.checked == "unchecked" for item in candidates):
        notes.append("accuracy is unchecked: give --val, or run `hvexport verify --val`")
    for item in candidates:
        ran_in = item.facts.get("float_precision", item.precision)
        if item.precision in ("fp16", "bf16") and ran_in != item.precision:
            notes.append(f"{item.key}: this processor ran it in {ran_in}; verify on the device")
    if options.this_cpu_only:
        notes.append("INT8 is for this CPU alone: on AVX2 without VNNI it may saturate")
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
        list(source.labels or ()) or workshop.evidence.class_names(source.classes or 0),
        options.budget,
        RewriteReport(
            report.rewrites,
            *(report.before.nodes, report.after.nodes),
            *(report.before.transposes, report.after.transposes),
        ),
        reference,
        candidates,
        notes=list(dict.fromkeys([*notes, *workshop.notes])),
        scores=list(source.scores),
    )


def _shown(value: object) -> str:
    """Numbers and flags are kept. Text may be a path or a token, and objects may hold either."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return repr(value) if isinstance(value, int | float | None) else "<not stored>"


def _spec(value: ir.Value) -> TensorSpec:
    shape = [dim if isinstance(dim, int) else str(dim.value or "?") for dim in value.shape or ()]
    return TensorSpec(value.name or "", shape, str((value.dtype or ir.DataType.FLOAT).numpy()))
