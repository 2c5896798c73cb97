"""Checks each saved candidate against the accuracy budget, and finds the cause of a failure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from hvexport.build.candidates import open_candidates
from hvexport.build.plan import is_required
from hvexport.build.staging import Staging
from hvexport.build.variants import FALLBACK_LEVEL, Lowering
from hvexport.build.worst_images import draw_worst_images
from hvexport.export.frames import InputFormat
from hvexport.export.locate import first_divergence
from hvexport.export.parity import check_session
from hvexport.export.trials import Trials
from hvexport.quantize.probe import STALE_TABLE_HINT
from hvexport.report.build_table import bundle_parts
from hvexport.report.worst_images import WorstImages
from hvexport.runtime.backends.registry import find_backend
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.runtime.bundle.folder import Sample
from hvexport.runtime.bundle.manifest import Candidate, Manifest
from hvexport.runtime.bundle.stored_parity import stored_parity
from hvexport.runtime.errors import CheckFailed
from hvexport.runtime.progress import log
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.comparison import compare_outputs
from hvexport.runtime.tasks.validation import compare
from hvexport.runtime.tensor_spec import Feeds, Run
from hvexport.runtime.text import as_text
from hvexport.targets.registry import TARGETS, target_of

# A reduced precision's error on synthetic inputs varies with the input size, but by less than
# this factor. More than that is a bug at that size.
_SPREAD_OVER_SIZES = 4


@dataclass(frozen=True)
class Validated:
    candidates: list[Candidate]
    """With their accuracy on the validation set."""
    notes: list[str]
    worst_images: WorstImages


def validate(
    candidates: Sequence[Candidate],
    lowering: Lowering,
    trials: Trials,
    stored: Sequence[Sample],
    input_format: InputFormat,
    staging: Staging,
) -> Validated:
    source, datasets, budget = lowering.portable.source, lowering.datasets, lowering.options.budget
    results, runs = {item.key: replace(item) for item in candidates}, {}

    def on_floats(run: Run, feeds: Feeds) -> Feeds:
        return run(input_format.feeds(feeds))

    compiled = [item for item in results.values() if item.rejected is None]
    for candidate, session in open_candidates(compiled, lowering, staging, timed=False):
        if isinstance(session, SessionError):
            candidate.rejected = str(session)
            continue
        try:
            candidate.facts = session.facts if candidate.checked == "run" else {}
            candidate.rejected = _fault_on_trials(candidate, session, trials, stored, budget)
        except SessionError as error:
            candidate.rejected = str(error)
        if candidate.rejected is None:
            runs[candidate.key] = partial(on_floats, session.run)
    log.info("validating %d candidates on %d inputs", len(runs), len(datasets.validation))
    reference = partial(on_floats, trials.reference)
    comparisons = compare(
        reference,
        runs,
        datasets.validation,
        datasets.batch,
        source.task,
        exact={key: budget.fp32_error for key in runs if results[key].precision == "fp32"},
        with_metrics=datasets.validation_is_real and source.trained,
        labels=datasets.labels,
    )
    notes = [
        f"{name} is empty for the stored inputs, so `bench` and `load` cannot check it on a "
        "device: run `hvexport verify --val` there"
        for name in source.outputs
        if not any(outputs[name].size for _, outputs in stored)
    ][:1]
    for key, comparison in comparisons.items():
        candidate = results[key]
        accuracy = comparison.result(candidate.precision, budget)
        if source.trained and not datasets.validation_is_real and candidate.precision != "fp32":
            # Synthetic images say little of a trained model's accuracy, but show a gross error.
            candidate.checked = "unchecked"
            if accuracy.error < _gross_error(candidate, budget.max_error(candidate.precision)):
                continue
            if datasets.table is not None and candidate.precision == "int8":
                accuracy.failures.append(STALE_TABLE_HINT)
        elif candidate.precision != "fp32":
            warning = source.task.sample_size_warning(accuracy.metrics, accuracy.samples, budget)
            notes += [warning] if warning else []
        candidate.accuracy = accuracy
        candidate.rejected = "; ".join(accuracy.failures) or None
    # A wrong FP32 result is a fault in the compiled code, which INT8's tolerance could hide.
    for item in results.values():
        target = target_of(item)
        exact = results[target.key("fp32")]
        if exact.rejected and not is_required(target, lowering.options):
            item.rejected = item.rejected or f"{exact.key} failed"
    int8 = {
        key: own.differences for key, own in comparisons.items() if results[key].precision == "int8"
    }
    worst = draw_worst_images(int8, runs, reference, source, datasets)
    return Validated(list(results.values()), notes, worst)


def require_named_precisions(manifest: Manifest, lowering: Lowering) -> None:
    """A precision that was asked for by name must pass. With `auto`, FP32 must."""
    options = lowering.options
    for candidate in manifest.candidates:
        named = candidate.name in (options.named_precisions or ("fp32",))
        if candidate.rejected and named and is_required(TARGETS[candidate.target], options):
            raise CheckFailed(
                f"{candidate.key} failed at {_cause(candidate, lowering)}: {candidate.rejected}."
                f" Nothing was written.\n\n{as_text(bundle_parts(manifest, None))}"
            )


def _cause(candidate: Candidate, lowering: Lowering) -> str:
    """The stage and the module at fault in a rejected candidate, as far as they can be found."""
    if candidate.accuracy is None:
        return "stage back end"
    if quantized := [record for record in candidate.layers if record.precision == "int8"]:
        worst = max(quantized, key=lambda record: record.error or 0)
        return f"stage precision, where {worst.module} adds the most error"
    stage = "stage back end" if candidate.precision == "fp32" else "stage precision"
    backend = find_backend(candidate.target)
    if not backend.runs_on_cpu or not backend.reads_onnx or candidate.precision == "int8":
        return stage
    target, config = TARGETS[candidate.target], dict(candidate.tuning)
    level = config.pop(FALLBACK_LEVEL)
    exact = lowering.variant(target, "fp32", config)
    failing = lowering.variant(target, candidate.precision, config, level)
    assert exact is not None and failing is not None
    feeds, limit = (
        next(lowering.datasets.batches(1)),
        lowering.options.budget.max_error(candidate.precision),
    )
    location = first_divergence(
        exact.model.load(), failing.model.load(), feeds, limit, candidate.target, candidate.settings
    )
    return stage + (f", where the first to diverge is {location}" if location else "")


def _fault_on_trials(
    candidate: Candidate, session: Session, trials: Trials, stored: Sequence[Sample], budget: Budget
) -> str | None:
    """Why the candidate fails at one of the batch or image sizes of the export, if it does."""
    if candidate.precision == "fp32":
        failure = check_session(candidate.target, session, trials, budget).failure
        return failure and failure.removeprefix("output ")
    candidate.stored_error = stored_parity(session, candidate, stored, budget, trials.task).error
    found = [
        compare_outputs(
            session.run(trial.feeds), trial.expected, candidate.precision, budget, trials.task
        )
        for trial in trials.held
    ]
    checked = list(zip(found, (trial.shapes for trial in trials.held), strict=True))
    usual = max(accuracy.error for accuracy, shapes in checked if shapes == checked[0][1])
    for accuracy, shapes in checked:
        if accuracy.failures and accuracy.error > _SPREAD_OVER_SIZES * usual:
            return f"at input {shapes}, {accuracy.failures[0]}"
    return None


def _gross_error(candidate: Candidate, limit: float) -> float:
    """The error above which a candidate is rejected even on synthetic images.

    They may triple the error that calibration measured, but not much more.
    """
    squares = [(layer.error or 0) ** 2 for layer in candidate.layers if layer.precision == "int8"]
    expected = sum(squares) ** 0.5 if squares else limit
    return max(limit, min(6 * expected, max(3 * limit, 0.6)))
