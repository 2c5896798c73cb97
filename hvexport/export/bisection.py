"""Pass bisection: finds the export stage and the model's line that cause a parity failure."""

import re
from collections.abc import Iterator

import onnx_ir as ir

from hvexport.capture.locations import SourceLocation
from hvexport.capture.trace import Capture, fixed_size_hint
from hvexport.export.locate import divergence_in_stage, first_divergence, location_in_message
from hvexport.export.locate_capture import divergence_in_capture
from hvexport.export.parity import Parity, check
from hvexport.export.trial_sizes import BATCHES
from hvexport.export.trials import NOISE, Trial, Trials
from hvexport.graph.edit import constant, operands
from hvexport.graph.files import file_bytes
from hvexport.rewrites.pipeline import Rewrite, apply_rewrite
from hvexport.runtime.backends.registry import REFERENCE_RUNTIME
from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.errors import CheckFailed, HvexportError, InputError
from hvexport.runtime.progress import log
from hvexport.runtime.tasks.budget import Budget
from hvexport.sources.source import Source


class RewriteError(Exception):
    """A rewrite raised an exception or changed the outputs. `fault` describes how."""

    def __init__(self, step: Rewrite, fault: str) -> None:
        self.step, self.fault = step, fault


def apply_pass(model: ir.Model, step: Rewrite) -> int:
    try:
        return apply_rewrite(model, step)
    except InputError, MemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise RewriteError(step, f"it raised {type(error).__name__}: {cause}") from error


def bisect_passes(
    source: Source,
    captured: Capture,
    steps: list[Rewrite],
    failed: Parity,
    trials: Trials,
    budget: Budget,
) -> Exception:
    """Finds the last graph that was right, and returns an error that names the stage after it."""
    assert failed.trial is not None
    if source.onnx_path is not None and (kind := _reduced_precision(captured.model)):
        return InputError(
            f"{source.onnx_path.name} is {kind}, and the runtimes do not agree on such a file. "
            "Give the FP32 model that it was made from: `hvexport build` reduces the precision "
            f"itself. The failure was {failure_text(failed, None)}"
        )
    log.info("parity failed: looking for the cause")
    target, trial, tolerance = failed.target, failed.trial, budget.fp32_error
    few_trials = trials.only(trial, *(other for other in trials.held[:3] if other is not trial))
    history, model = [], captured.model
    for step in steps:
        after = model.clone()
        if apply_pass(after, step):
            history.append((model, step))
            model = after

    for before, step in reversed(history):
        if check(target, file_bytes(before), few_trials, budget).failure is None:

            def stage(copy: ir.Model, step: Rewrite = step) -> ir.Model:
                apply_pass(copy, step)
                return copy

            location = divergence_in_stage(before, stage, trial.feeds, tolerance, target)
            return RewriteError(step, failure_text(failed, location))
    if target != REFERENCE_RUNTIME:
        location = first_divergence(model, model, trial.feeds, tolerance, target)
        hint = f"Write that line with other operators, or give --target {REFERENCE_RUNTIME}"
        return CheckFailed(f"stage back end: {failure_text(failed, location)}. {hint}")
    return _capture_fault(source, captured, failed, trials, budget)


def _reduced_precision(model: ir.Model) -> str | None:
    """Says whether the graph computes in INT8 or 16 bits. Compressed weights do not count."""
    computed = [n for n in model.graph.all_nodes() if any(constant(v) is None for v in operands(n))]
    if any(re.search("Quantize|^QLinear|^QGemm|Integer", node.op_type) for node in computed):
        return "quantized already"
    halves = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return "in 16 bits" if any(v.dtype in halves for n in computed for v in n.outputs) else None


def _capture_fault(
    source: Source, captured: Capture, failed: Parity, trials: Trials, budget: Budget
) -> HvexportError:
    assert failed.trial is not None
    trial, location = failed.trial, None
    try:
        if source.module is not None:
            location = divergence_in_capture(source, captured.model, trial.feeds, budget.fp32_error)
    except SessionError as error:
        location = location_in_message(captured.model, str(error))
    fault, content = failure_text(failed, location), file_bytes(captured.model)
    others = (other for other in trials.held if other is not trial and other.kind == NOISE)

    def passes(alone: Trial) -> bool:
        return check(failed.target, content, trials.only(alone), budget).failure is None

    right = next(filter(passes, others), None)
    # A large batch may fail only because it holds a rare input that shows the bug. The batch size
    # is the cause only if each of its samples passes alone.
    if (
        right is None
        or right.sizes == trial.sizes
        or not all(map(passes, _single_samples(source, trial, trials)))
    ):
        return CheckFailed(f"stage capture: {fault}")
    axes = [name for name, size in trial.sizes.items() if size != right.sizes[name]]
    broken = (c for c in captured.conditions if c.in_python and not c.holds(trial.sizes))
    cause = next((f"{c.where} depends on it, and " for c in broken), "")
    hint = "Give --batch a number" if axes == ["batch"] else fixed_size_hint(source)
    return InputError(f"the {' and '.join(axes)} cannot be dynamic: {cause}{fault}. {hint}")


def _single_samples(source: Source, trial: Trial, trials: Trials) -> Iterator[Trial]:
    """Each sample of a trial that differs from the usual one only in its batch size."""
    usual = trials.held[0].sizes
    if trial.sizes == usual or trial.sizes | {"batch": usual.get("batch", 0)} != usual:
        return
    batched = [spec.name for spec in source.inputs if spec.batched]
    for row in range(min(trial.sizes["batch"], max(BATCHES))):
        feeds = trial.feeds | {name: trial.feeds[name][row : row + 1] for name in batched}
        yield Trial(feeds, trials.reference(feeds))


def failure_text(failed: Parity, location: SourceLocation | None) -> str:
    where = "" if location is None else f"; the first to diverge is {location}"
    return f"on {failed.target} at input {failed.trial}, {failed.failure}{where}"
