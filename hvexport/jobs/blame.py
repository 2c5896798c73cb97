"""Which stage of an export, and which line of the model, is at fault when parity fails."""

import onnx_ir as ir

from hvexport.capture.places import Place
from hvexport.capture.source import Source
from hvexport.capture.trace import Capture
from hvexport.graph.files import file_bytes
from hvexport.jobs.locate import divergence_in_stage, first_divergence, place_in_message
from hvexport.jobs.locate_capture import divergence_in_capture
from hvexport.jobs.parity import CPU_TARGETS, Parity, check
from hvexport.jobs.trials import Trial
from hvexport.rewrites.pipeline import Rewrite, apply_rewrite
from hvexport.runtime.errors import CheckFailed, HvexportError, InputError
from hvexport.runtime.metrics import Budget
from hvexport.runtime.progress import log
from hvexport.runtime.sessions import SessionError


class RewriteError(Exception):
    """Carries a rewrite that is at fault, and how."""

    def __init__(self, step: Rewrite, fault: str) -> None:
        self.step, self.fault = step, fault


def apply_or_blame(model: ir.Model, step: Rewrite) -> int:
    try:
        return apply_rewrite(model, step)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise RewriteError(step, f"it raised {type(error).__name__}: {cause}") from error


def blame(
    source: Source,
    captured: Capture,
    steps: list[Rewrite],
    failed: Parity,
    trials: list[Trial],
    budget: Budget,
) -> Exception:
    """Finds the stage after the last graph that was right."""
    assert failed.trial is not None
    log.info("parity failed: looking for the cause")
    target, trial, tolerance = failed.target, failed.trial, budget.fp32_error
    history, model = [], captured.model
    for step in steps:
        after = model.clone()
        if apply_or_blame(after, step):
            history.append((model, step))
            model = after

    for before, step in reversed(history):
        if check(target, file_bytes(before), [trial], budget).failure is None:

            def stage(copy: ir.Model, step: Rewrite = step) -> ir.Model:
                apply_or_blame(copy, step)
                return copy

            place = divergence_in_stage(before, stage, trial.feeds, tolerance, target)
            return RewriteError(step, failure_text(failed, place))
    if target != CPU_TARGETS[0]:
        place = first_divergence(model, model, trial.feeds, tolerance, target)
        cure = "Write that line with other operators, or give --target onnxruntime"
        return CheckFailed(f"stage back end: {failure_text(failed, place)}. {cure}")
    return _blame_capture(source, captured, failed, trials, budget)


def _blame_capture(
    source: Source, captured: Capture, failed: Parity, trials: list[Trial], budget: Budget
) -> HvexportError:
    assert failed.trial is not None
    trial, place = failed.trial, None
    try:
        if source.module is not None:
            place = divergence_in_capture(source, captured.model, trial.feeds, budget.fp32_error)
    except SessionError as error:
        place = place_in_message(captured.model, str(error))
    fault, content = failure_text(failed, place), file_bytes(captured.model)
    others = (other for other in trials if other is not trial)
    right = next(
        (t for t in others if check(failed.target, content, [t], budget).failure is None), None
    )
    if right is None:
        return CheckFailed(f"stage capture: {fault}")
    axes = [name for name, size in trial.sizes.items() if size != right.sizes[name]]
    broken = (c for c in captured.conditions if c.in_python and not c.holds(trial.sizes))
    cause = next((f"{c.where} depends on it, and " for c in broken), "")
    cure = "Give --batch a number" if axes == ["batch"] else "Leave out --dynamic-size"
    return InputError(f"the {' and '.join(axes)} cannot be dynamic: {cause}{fault}. {cure}")


def failure_text(failed: Parity, place: Place | None) -> str:
    where = "" if place is None else f"; the first to diverge is {place}"
    return f"on {failed.target} at input {failed.trial}, {failed.failure}{where}"
