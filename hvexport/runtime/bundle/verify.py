"""Validating a bundle's files again, on this machine and on new images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hvexport.runtime.backends.registry import BACKENDS
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.runtime.bench.crashes import find_crashes
from hvexport.runtime.bundle.availability import Runnable, nothing_runs, portable
from hvexport.runtime.bundle.execution import Execution, how_it_ran
from hvexport.runtime.bundle.folder import PORTABLE, Bundle
from hvexport.runtime.bundle.manifest import Candidate, Manifest
from hvexport.runtime.bundle.stored_parity import stored_parity
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.machine import is_installed, this_machine
from hvexport.runtime.progress import log
from hvexport.runtime.records import FLATTENED
from hvexport.runtime.table import Row, accuracy_notes, candidate_row, table_of
from hvexport.runtime.tasks.comparison import Accuracy, empty_outputs_error, reference_metrics
from hvexport.runtime.tasks.meter import MetricFunction, Metrics
from hvexport.runtime.tasks.registry import HasMetrics
from hvexport.runtime.tasks.validation import ValidationSet, compare
from hvexport.runtime.text import Part, Printable


@dataclass
class Verification(HasMetrics, Printable):
    """Each of `candidates` holds its newly measured accuracy. `passed` covers only those."""

    model: str
    passed: bool
    reference_error: float
    """The error of `model.onnx` against PyTorch's outputs for the stored inputs."""
    candidates: list[Candidate]
    skipped: dict[str, str]
    rows: list[Row]
    notes: list[str]
    metrics: Metrics = field(default_factory=dict, metadata=FLATTENED)
    """The metrics of `model.onnx`."""

    def parts(self) -> list[Part]:
        return [self.model, "", table_of(self.rows), "", *self.notes]


def verify_bundle(
    bundle: Bundle,
    here: Runnable,
    samples: ValidationSet | None,
    threads: int | None,
    metric: MetricFunction | None,
) -> Verification:
    manifest, stored, kept = bundle.manifest, bundle.samples(), here.candidates(bundle)
    if samples is None:
        empty = [name for name in stored[0][1] if not any(own[name].size for _, own in stored)]
        _require_values(empty, manifest, "the stored inputs")
    elif manifest.source.trained and any(item.precision != "fp32" for item in kept):
        needed = manifest.task.min_samples(manifest.budget)
        if len(samples) < needed:
            raise InputError(f"{len(samples)} images are too few to validate on: give {needed}")

    readers = [portable(name) for name, backend in BACKENDS.items() if backend.reads_onnx]
    crashes = {}
    if not manifest.machine.same_as(this_machine()):  # the build machine has run them all
        installed = [item for item in readers if is_installed(item.target)]
        crashes = find_crashes(bundle, installed + kept, threads, here.devices)

    def open_and_check(candidate: Candidate, device: str | None) -> tuple[Session, Accuracy]:
        if candidate.key in crashes:
            raise SessionError(crashes[candidate.key])
        session = bundle.open(candidate, threads, device, timed=False)
        return session, stored_parity(
            session, candidate, stored, manifest.budget, manifest.stored_task
        )

    reference, parity = _open_reference(readers, open_and_check)
    if not parity.passed:
        raise CheckFailed(f"{PORTABLE} does not give the stored outputs: {parity.failures[0]}")
    sessions, found, ran = {}, {}, dict[str, Execution]()
    for item in kept:
        log.info("loading %s", item.key)
        try:
            sessions[item.key], found[item.key] = open_and_check(item, here.devices[item.target])
            ran[item.key] = how_it_ran(item, sessions[item.key], stored[0][0])
        except SessionError as error:
            found[item.key] = Accuracy(float("inf"), 0, failures=[str(error)])
    if samples is not None:
        found |= _validate(reference, sessions, samples, manifest, metric)
    checked = [replace(item, accuracy=found[item.key], latency=None, layers=[]) for item in kept]
    for item in checked:
        # The stored inputs show only that outputs are unchanged, not that they were ever accurate.
        execution = ran.get(item.key, Execution())
        item.checked = "run" if samples is not None or execution.accuracy_checked else "unchecked"
        if execution.int8_share is not None:
            item.int8_share = execution.int8_share
    result = _result(bundle, parity.error, checked, here.skipped)
    result.notes += [note for execution in ran.values() for note in execution.notes]
    result.notes.append(
        f"validated against {PORTABLE} on {len(samples)} samples"
        if samples is not None
        else "validated on the stored inputs alone: give --val for the task's metrics"
    )
    if manifest.task.metric and metric is None:
        result.notes.append(f"{manifest.task.metric} was not checked: give --metric and --val")
    return result


def _open_reference(
    readers: Sequence[Candidate],
    open_and_check: Callable[[Candidate, None], tuple[Session, Accuracy]],
) -> tuple[Session, Accuracy]:
    """`model.onnx`, on the first runtime that can run it."""
    problems = []
    for reader in readers:
        try:
            return open_and_check(reader, None)
        except (InputError, SessionError) as error:
            problems.append(f"{reader.key}: {error}")
    raise nothing_runs(problems)


def _require_values(empty: Sequence[str], manifest: Manifest, inputs: str) -> None:
    varying = {s.name for s in manifest.outputs if not all(isinstance(n, int) for n in s.shape)}
    if name := next((name for name in empty if name in varying), None):
        raise empty_outputs_error(f"{name} is empty for all of {inputs}")


def _validate(
    reference: Session,
    sessions: Mapping[str, Session],
    samples: ValidationSet,
    manifest: Manifest,
    metric: MetricFunction | None,
) -> dict[str, Accuracy]:
    task, budget, trained = (
        manifest.task.with_metric(metric),
        manifest.budget,
        manifest.source.trained,
    )
    precisions = {item.key: item.precision for item in manifest.kept}
    comparisons = compare(
        reference.run,
        {key: session.run for key, session in sessions.items()},
        samples,
        manifest.batch,
        task,
        exact={key: budget.fp32_error for key in sessions if precisions[key] == "fp32"},
        with_metrics=trained,
        labels=task.read_labels(samples, manifest.labels) if trained else None,
    )
    for comparison in comparisons.values():
        _require_values(comparison.empty_outputs, manifest, "these images")
    return {key: own.result(precisions[key], budget) for key, own in comparisons.items()}


def _result(
    bundle: Bundle, error: float, checked: list[Candidate], skipped: dict[str, str]
) -> Verification:
    manifest, accuracies = bundle.manifest, [item.accuracy for item in checked if item.accuracy]
    size = (bundle.folder / PORTABLE).stat().st_size / 1e6
    rows = [Row(PORTABLE, "fp32", "reference", size_mb=size, error=error)]
    rows[0].show_metrics(reference_metrics(accuracies))
    for item in checked:
        rows.append(
            replace(candidate_row(item, bundle.folder), selected=manifest.is_selected(item))
        )
    rows += [
        Row(item.key, item.shown_precision, "not run")
        for item in manifest.kept
        if item.target in skipped or item.key in skipped
    ]
    notes = ["* selected"] * any(row.selected for row in rows)
    notes += accuracy_notes(manifest, checked)
    warnings = (
        manifest.task.sample_size_warning(own.metrics, own.samples, manifest.budget)
        for own in accuracies
    )
    notes += dict.fromkeys(filter(None, warnings))
    notes += [f"{target} was not run: {reason}" for target, reason in skipped.items()]
    passed = all(accuracy.passed for accuracy in accuracies)
    metrics = reference_metrics(accuracies, "reference_")
    return Verification(manifest.title, passed, error, checked, skipped, rows, notes, metrics)
