"""From a Source to the verified FP32 graph that all targets take."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from hvexport.capture.places import Place
from hvexport.capture.source import Source
from hvexport.capture.trace import Capture, Size, capture
from hvexport.graph.edit import Array
from hvexport.graph.files import file_bytes
from hvexport.graph.shapes import infer_shapes
from hvexport.jobs import trials as planning
from hvexport.jobs.locate import divergence_in_stage, first_divergence, place_in_message
from hvexport.jobs.locate_capture import divergence_in_capture
from hvexport.jobs.metadata import describe
from hvexport.jobs.parity import CPU_TARGETS, Parity, check
from hvexport.jobs.trials import Trial
from hvexport.rewrites.pipeline import Rewrite, apply_rewrite, pipeline
from hvexport.runtime.errors import CheckFailed, HvexportError, InputError
from hvexport.runtime.metrics import Budget
from hvexport.runtime.progress import log
from hvexport.runtime.records import write_whole
from hvexport.runtime.sessions import SessionError


@dataclass(frozen=True)
class Applied:
    name: str
    effect: str
    changes: int


@dataclass(frozen=True)
class Census:
    nodes: int
    transposes: int
    rank: int

    @classmethod
    def of(cls, model: ir.Model) -> "Census":
        shapes = [v.shape for node in model.graph for v in node.outputs if v.shape is not None]
        transposes = sum(node.op_type == "Transpose" for node in model.graph)
        return cls(len(model.graph), transposes, max(map(len, shapes), default=0))


@dataclass(frozen=True)
class GraphReport:
    rewrites: list[Applied]
    before: Census
    after: Census
    errors: dict[str, float]  # the worst relative error on each target
    verified_at: list[str]
    skipped: dict[str, str] = field(default_factory=dict)  # a faulty rewrite of ours -> its fault


@dataclass(frozen=True)
class Portable:
    """Clone `model` before editing it, and save it through `file_bytes`."""

    model: ir.Model
    report: GraphReport
    source: Source
    captured: Capture
    trials: list[Trial]
    budget: Budget

    def plain(self) -> "Portable":
        """The same trace with no speed rewrite, verified in its turn."""
        speed = {step.name for step in pipeline() if step.optional and step.name != "simplify"}
        runtimes = list(self.report.errors)
        return _optimise(
            self.source, self.captured, self.trials, self.budget, runtimes, None, speed
        )

    def reference(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """`source.run`, but with the batch axis kept where `squeeze()` would take it."""
        return planning.reference(self.source, self.captured, feeds)


def make_portable(
    source: Source,
    budget: Budget | None = None,
    file: Path | None = None,
    targets: Collection[str] = CPU_TARGETS,
) -> Portable:
    """Captures, rewrites and verifies. `file` is where the graph is saved to be verified.

    It is verified on both CPU runtimes, unless `targets` holds ONNX Runtime alone.
    """
    runtimes = CPU_TARGETS[:1] if set(targets) == {CPU_TARGETS[0]} else CPU_TARGETS
    budget = budget or Budget()
    log.info("capturing %s", source.name)
    if source.options.dynamic_size:
        captured, trials = _capture_any_size(source, budget)
    else:
        captured, trials = _capture(source, None, None)
    return _optimise(source, captured, trials, budget, runtimes, file, ())


def _capture(source: Source, size: Size | None, step: Size | None) -> tuple[Capture, list[Trial]]:
    captured = capture(source, size)
    infer_shapes(captured.model)
    return captured, planning.make_trials(source, captured, step)


def _capture_any_size(source: Source, budget: Budget) -> tuple[Capture, list[Trial]]:
    """A trace holds one side of each `if` on the size, so it may matter which size is traced."""
    step = planning.size_step(source)
    if source.module is not None:
        try:
            captured, trials = _capture(source, planning.unremarkable_size(source, step), step)
            if check("onnxruntime", file_bytes(captured.model), trials, budget).failure is None:
                return captured, trials
        except InputError:
            log.info("tracing again at the model's own size")
    return _capture(source, None, step)


class _RewriteError(Exception):
    """Carries a rewrite that is at fault, and how."""

    def __init__(self, step: Rewrite, fault: str) -> None:
        self.step, self.fault = step, fault


def _optimise(
    source: Source,
    captured: Capture,
    trials: list[Trial],
    budget: Budget,
    runtimes: Sequence[str],
    file: Path | None,
    skip: Collection[str],
) -> Portable:
    skipped: dict[str, str] = {}
    while True:
        steps, model = pipeline({*skip, *skipped}), captured.model.clone()
        try:
            log.info("rewriting")
            applied = [Applied(step.name, step.effect, _apply(model, step)) for step in steps]
            describe(model, source)
            log.info("verifying")
            results = verify(model, trials, budget, runtimes, file)
            if results[-1].failure is not None:
                raise _blame(source, captured, steps, results[-1], trials, budget)
        except _RewriteError as error:
            name = error.step.name
            stage = "simplification" if name == "simplify" else f"rewrite {name}"
            if not error.step.optional:
                raise CheckFailed(f"stage {stage}: {error.fault}") from error
            skipped[name] = error.fault
            log.warning("exporting without our %s, which is at fault: %s", stage, error.fault)
            continue
        errors = {result.target: result.error for result in results}
        sizes = [str(trial) for trial in trials]
        before, after = Census.of(captured.model), Census.of(model)
        report = GraphReport(_summed(applied), before, after, errors, sizes, skipped)
        return Portable(model, report, source, captured, trials, budget)


def verify(
    model: ir.Model,
    trials: Sequence[Trial],
    budget: Budget,
    targets: Sequence[str],
    file: Path | None,
) -> list[Parity]:
    """Saves `model` and checks the file on each target, up to the first that fails."""
    results: list[Parity] = []
    with tempfile.TemporaryDirectory(prefix="hvexport-") as folder:
        file = file or Path(folder, "model.onnx")
        write_whole(file, file_bytes(model))
        for target in targets:
            results.append(check(target, file, trials, budget))
            if results[-1].failure is not None:
                break
    return results


def _summed(applied: list[Applied]) -> list[Applied]:
    """A rewrite that runs more than once is reported once."""
    effects = {step.name: step.effect for step in applied}
    return [
        Applied(name, effect, sum(step.changes for step in applied if step.name == name))
        for name, effect in effects.items()
    ]


def _apply(model: ir.Model, step: Rewrite) -> int:
    try:
        return apply_rewrite(model, step)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise _RewriteError(step, f"it raised {type(error).__name__}: {cause}") from error


def _blame(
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
        if _apply(after, step):
            history.append((model, step))
            model = after

    for before, step in reversed(history):
        if check(target, file_bytes(before), [trial], budget).failure is None:

            def stage(copy: ir.Model, step: Rewrite = step) -> ir.Model:
                _apply(copy, step)
                return copy

            place = divergence_in_stage(before, stage, trial.feeds, tolerance, target)
            return _RewriteError(step, failure_text(failed, place))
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
