"""From a Source to the verified FP32 graph that all targets take."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from hvexport.capture.trace import Capture, capture
from hvexport.data.dataset import Samples
from hvexport.export.bisection import RewriteError, apply_pass, bisect_passes
from hvexport.export.metadata import describe
from hvexport.export.parity import Parity, Stop, check
from hvexport.export.trial_sizes import size_step, unaligned_size
from hvexport.export.trials import Trials, make_trials, real_inputs
from hvexport.graph.files import file_bytes
from hvexport.graph.shapes import infer_shapes
from hvexport.graph.statistics import GraphStatistics
from hvexport.rewrites.pipeline import MORE_ACCURATE, Rewrite, pipeline
from hvexport.runtime.backends.registry import REFERENCE_RUNTIME
from hvexport.runtime.bundle.manifest import RewriteRecord
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.memory import release_memory
from hvexport.runtime.progress import log
from hvexport.runtime.records import write_atomically
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.comparison import empty_outputs_error
from hvexport.runtime.tensor_spec import Array
from hvexport.sources.sampling import Size
from hvexport.sources.source import Source
from hvexport.targets.registry import PORTABLE_RUNTIMES

# The share of the tolerance that an export should stay in, since other images give more error.
_ERROR_MARGIN = 1 / 3


@dataclass(frozen=True)
class GraphReport:
    rewrites: list[RewriteRecord]
    before: GraphStatistics
    after: GraphStatistics
    errors: dict[str, float]  # the worst relative error on each target
    verified_at: list[str]
    skipped: dict[str, str] = field(default_factory=dict)  # a rewrite that was left out -> why


@dataclass(frozen=True)
class Portable:
    """Clone `model` before editing it, and save it through `file_bytes`."""

    model: ir.Model
    report: GraphReport
    source: Source
    captured: Capture
    trials: Trials
    budget: Budget

    @property
    def notes(self) -> list[str]:
        return [*self.source.notes, *self.captured.notes, *self.trials.notes]

    def unoptimized(self) -> ir.Model:
        """The same trace with no speed rewrite. It is not verified."""
        used = {record.name for record in self.report.rewrites}
        model = self.captured.model.clone()
        try:
            for step in (step for step in pipeline() + MORE_ACCURATE if step.name in used):
                if not step.optional or step.name == "simplify":
                    apply_pass(model, step)
        except RewriteError as error:
            raise CheckFailed(f"stage rewrite {error.step.name}: {error.fault}") from error
        describe(model, self.source)
        return model

    def reference(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """`source.run`, but with the batch axis kept where `squeeze()` would remove it."""
        return self.trials.reference(dict(feeds))


def make_portable(
    source: Source,
    budget: Budget | None = None,
    file: Path | None = None,
    runtimes: Sequence[str] = PORTABLE_RUNTIMES,
    images: Samples | None = None,
    most_images: int | None = None,
) -> Portable:
    """Captures, rewrites and verifies. `file` is where the graph is saved to be verified.

    It is verified on each of `runtimes`, with synthetic inputs and the first `most_images` of
    `images`.
    """
    budget = budget or Budget()
    log.info("tracing %s", source.name)
    step = size_step(source) if source.options.dynamic_size else None

    def captured_at(size: Size | None) -> tuple[Capture, Trials]:
        captured = capture(source, size, real_inputs(source, images))
        infer_shapes(captured.model)
        return captured, make_trials(source, captured, step, images, most_images)

    if step is None or source.module is None:
        captured, trials = captured_at(None)
    else:
        captured, trials = _better_trace(captured_at, unaligned_size(source, step), budget)
    return _optimise(source, captured, trials, budget, runtimes, file)


def _better_trace(
    captured_at: Callable[[Size | None], tuple[Capture, Trials]], size: Size, budget: Budget
) -> tuple[Capture, Trials]:
    """Traces at `size`, or at the model's own size if that trace is wrong.

    A trace holds only one branch of each `if` on the size, so the traced size can matter.
    """
    with suppress(InputError):
        captured, trials = captured_at(size)
        synthetic = trials.only(*trials.held)
        if check(REFERENCE_RUNTIME, file_bytes(captured.model), synthetic, budget).failure is None:
            return captured, trials
    log.info("tracing again at the model's own size")
    return captured_at(None)


def _optimise(
    source: Source,
    captured: Capture,
    trials: Trials,
    budget: Budget,
    runtimes: Sequence[str],
    file: Path | None,
) -> Portable:
    skipped: dict[str, str] = {}
    last_steps: list[Rewrite] = []
    while True:
        release_memory()
        steps, model = pipeline(skipped) + last_steps, captured.model.clone()
        try:
            log.info(
                "rewriting again, for a smaller error" if last_steps else "rewriting for speed"
            )
            applied = [
                RewriteRecord(step.name, step.effect, apply_pass(model, step)) for step in steps
            ]
            describe(model, source)
            accuracy = _AccuracySteps(model, budget, () if last_steps else MORE_ACCURATE)
            results = verify(model, trials, budget, runtimes, file, accuracy.are_needed)
            if accuracy.are_needed(results[-1]):
                last_steps = accuracy.applicable
                continue
            if results[-1].failure is not None:
                raise bisect_passes(source, captured, steps, results[-1], trials, budget)
        except RewriteError as error:
            name = error.step.name
            stage = "simplification" if name == "simplify" else f"rewrite {name}"
            if not error.step.optional:
                raise CheckFailed(f"stage {stage}: {error.fault}") from error
            skipped[name] = error.fault
            log.warning("exporting without our %s, which is at fault: %s", stage, error.fault)
            continue
        errors = {result.target: result.error for result in results}
        if undecided := [name for result in results for name in result.undecided]:
            raise empty_outputs_error(
                f"the output {undecided[0]} depends on near ties for every input tried"
            )
        before, after = GraphStatistics.of(captured.model), GraphStatistics.of(model)
        report = GraphReport(_summed(applied), before, after, errors, trials.shapes, skipped)
        return Portable(model, report, source, captured, trials, budget)


@dataclass
class _AccuracySteps:
    """Rewrites that cost speed, and so are applied only if the error calls for them."""

    model: ir.Model
    budget: Budget
    steps: Sequence[Rewrite]

    @cached_property
    def applicable(self) -> list[Rewrite]:
        copy = self.model.clone()
        return [step for step in self.steps if step.apply(copy)]

    def are_needed(self, result: Parity) -> bool:
        """Only the reference runtime must leave a margin.

        OpenVINO's rounding depends on its thread count, and the graph must not depend on how busy
        the machine was.
        """
        share = _ERROR_MARGIN if result.target == REFERENCE_RUNTIME else 1
        return result.error > self.budget.fp32_error * share and bool(self.applicable)


def verify(
    model: ir.Model,
    trials: Trials,
    budget: Budget,
    targets: Sequence[str],
    file: Path | None,
    stop: Stop | None = None,
) -> list[Parity]:
    """Saves `model` and checks the file on each target, until one fails or `stop` says so."""
    results: list[Parity] = []
    with tempfile.TemporaryDirectory(prefix="hvexport-") as folder:
        file = file or Path(folder, "model.onnx")
        release_memory()
        write_atomically(file, file_bytes(model))
        for target in targets:
            release_memory()
            log.info("verifying on %s", target)
            results.append(check(target, file, trials, budget, stop))
            if results[-1].failure is not None or (stop and stop(results[-1])):
                break
    return results


def _summed(applied: list[RewriteRecord]) -> list[RewriteRecord]:
    """A rewrite that runs more than once is reported once."""
    effects = {step.name: step.effect for step in applied}
    return [
        RewriteRecord(name, effect, sum(step.count for step in applied if step.name == name))
        for name, effect in effects.items()
    ]
