"""The results table that `build`, `verify`, `bench` and the reports share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hvexport.runtime.backends.registry import find_backend
from hvexport.runtime.bundle.manifest import Candidate, Manifest
from hvexport.runtime.records import FLATTENED, stored_as
from hvexport.runtime.tasks.meter import Metrics
from hvexport.runtime.tasks.registry import HasMetrics, metric_columns
from hvexport.runtime.text import TextTable


@dataclass
class Row(HasMetrics):
    model: str
    precision: str
    result: str = field(metadata=stored_as("verdict"))
    selected: bool = False
    threads: int | None = None
    batch: int | None = None
    size_mb: float | None = None
    latency_ms: float | None = None
    margin: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    compute_ms: float | None = None
    throughput: float | None = None
    speedup: float | None = None
    load_s: float | None = None
    peak_mb: float | None = None
    error: float | None = None
    metrics: Metrics = field(
        default_factory=lambda: dict.fromkeys(metric_columns()), metadata=FLATTENED
    )
    int8_share: float | None = None
    samples: int | None = None
    limits: str | None = None
    """This and `samples` are for JSON and CSV. A table gives them in its notes."""

    def show_metrics(self, metrics: Metrics) -> None:
        self.metrics = {name: metrics.get(name) for name in metric_columns()}


def result_text(candidate: Candidate) -> str:
    """Reads "pass" only when the real runtime ran the candidate within the budget."""
    accuracy = candidate.accuracy
    if candidate.is_unoptimized:
        return "unoptimized export"
    if candidate.rejected is not None:
        return f"rejected: {candidate.rejected}"
    if accuracy and not accuracy.passed:
        return f"FAIL: {'; '.join(accuracy.failures)}"
    if accuracy and candidate.checked == "run":
        return "pass"
    state = "simulated" if accuracy and candidate.checked == "simulated" else "unchecked"
    progress = find_backend(candidate.target).build_status(candidate.roles)
    return f"{progress}; accuracy {state}" if progress else f"accuracy {state}"


def candidate_row(candidate: Candidate, folder: Path | None) -> Row:
    row = Row(candidate.key, candidate.shown_precision, result_text(candidate))
    if folder and candidate.files:
        deployed = find_backend(candidate.target).deployed(candidate.roles)
        row.size_mb = sum((folder / candidate.files[n]).stat().st_size for n in deployed) / 1e6
    if candidate.latency:
        row.latency_ms = candidate.latency.p50_ms
    if candidate.accuracy:
        row.error = candidate.accuracy.error
        row.show_metrics(candidate.accuracy.metrics)
        row.samples, row.limits = candidate.accuracy.samples, "; ".join(candidate.accuracy.limits)
    if candidate.precision == "int8":
        row.int8_share = candidate.int8_share
    return row


def accuracy_notes(manifest: Manifest, candidates: Sequence[Candidate]) -> list[str]:
    """The task, and the metrics and limits of each selected candidate among `candidates`.

    For a target with no selection, every candidate is listed.
    """
    task = manifest.task
    notes = [f"task: {task}"]
    for item in candidates:
        is_shown = manifest.is_selected(item) or item.target not in manifest.selected
        if is_shown and (own := item.accuracy) is not None:
            # FP32 equals the reference, so an interval for its loss would say nothing.
            detail = None if item.precision == "fp32" else task.describe(own.metrics, own.samples)
            if text := "; ".join(filter(None, [*own.limits, detail])):
                notes.append(f"{item.key}, on {own.samples} inputs: {text}")
    return notes


def table_of(rows: Sequence[Row]) -> TextTable:
    """Columns in which no row has a value are left out."""
    columns = _columns()
    shown = [name for name in columns if any(getattr(row, name) is not None for row in rows)]
    return TextTable(
        [columns[name][0] for name in shown],
        [[_cell(row, name, columns[name][1]) for name in shown] for row in rows],
        [bool(columns[name][1]) for name in shown],
        [row.selected for row in rows],
    )


def _cell(row: Row, name: str, style: str) -> str:
    value = getattr(row, name)
    if value is None:
        return "-"
    suffix = {"model": " *" * row.selected, "speedup": "x"}.get(name, "")
    return format(value, style) + suffix


def _columns() -> dict[str, tuple[str, str]]:
    """The heading and the format of each field of a row. A column without a format is text."""
    return {
        "model": ("model", ""),
        "precision": ("precision", ""),
        "threads": ("threads", "d"),
        "batch": ("batch", "d"),
        "size_mb": ("size MB", ".1f"),
        "latency_ms": ("latency ms", ".2f"),
        "margin": ("+/-", ".0%"),
        "p90_ms": ("p90", ".2f"),
        "p99_ms": ("p99", ".2f"),
        "compute_ms": ("GPU ms", ".2f"),
        "throughput": ("images/s", ".1f"),
        "speedup": ("speed-up", ".2f"),
        "load_s": ("load s", ".2f"),
        "peak_mb": ("peak MB", ".0f"),
        "error": ("error", ".2g"),
        **metric_columns(),
        "int8_share": ("INT8 share", ".0%"),
        "result": ("result", ""),
    }
