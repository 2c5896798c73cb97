"""The one table that `build`, `verify`, `bench` and the reports end with."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvexport.runtime.manifest import BASELINE, Candidate, Manifest
from hvexport.runtime.text import aligned
from hvexport.runtime.timing import Latency

# Field of Row -> heading and format. The columns without a format are text.
COLUMNS = {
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
    "agreement": ("agreement", ".1%"),
    "error": ("logit error", ".2g"),
    "top1": ("top-1", ".1%"),
    "int8_share": ("INT8 share", ".0%"),
    "verdict": ("verdict", ""),
}


@dataclass
class Row:
    model: str
    precision: str
    verdict: str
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
    agreement: float | None = None
    error: float | None = None
    top1: float | None = None
    int8_share: float | None = None


def verdict(candidate: Candidate) -> str:
    """Reads "pass" only when the real runtime ran the candidate within the budget."""
    accuracy = candidate.accuracy
    if candidate.rejected == BASELINE:
        return BASELINE
    if candidate.rejected is not None:
        return f"rejected: {candidate.rejected}"
    if accuracy and not accuracy.passed:
        return f"FAIL: {'; '.join(accuracy.failures)}"
    if accuracy and candidate.checked == "run":
        return "pass"
    state = "simulated" if accuracy and candidate.checked == "simulated" else "unchecked"
    if candidate.target != "tensorrt":
        return f"accuracy {state}"
    built = any(name.endswith(".engine") for name in candidate.files)
    return f"{'built, not run' if built else 'ONNX written, not built'}; accuracy {state}"


def candidate_row(candidate: Candidate, folder: Path | None, baseline: Latency | None) -> Row:
    row = Row(candidate.key, candidate.shown_precision, verdict(candidate))
    if folder and candidate.files:
        engines = [name for name in candidate.files if name.endswith(".engine")]
        deployed = engines[-1:] or candidate.files
        row.size_mb = sum((folder / name).stat().st_size for name in deployed) / 1e6
    if candidate.latency:
        row.latency_ms = candidate.latency.p50_ms
        row.speedup = baseline.p50_ms / row.latency_ms if baseline else None
    if accuracy := candidate.accuracy:
        row.agreement, row.error, row.top1 = accuracy.agreement, accuracy.error, accuracy.top1
    if candidate.precision == "int8":
        row.int8_share = candidate.int8_share
    return row


def bundle_rows(manifest: Manifest, folder: Path | None) -> list[Row]:
    """The reference, then each candidate. Without `folder`, as after a failed build, no sizes."""
    reference = manifest.reference
    rows = [Row(reference.name, "fp32", "reference", top1=reference.top1)]
    if reference.size_bytes:
        rows[0].size_mb = reference.size_bytes / 1e6
    if reference.latency:
        rows[0].latency_ms, rows[0].speedup = reference.latency.p50_ms, 1.0
    for candidate in manifest.candidates:
        rows.append(candidate_row(candidate, folder, reference.latency))
        rows[-1].selected = manifest.is_selected(candidate)
    for row in rows:
        row.top1 = row.top1 if manifest.source.trained else None
        row.speedup = None if manifest.busy else row.speedup
    return rows


def bundle_text(manifest: Manifest, folder: Path | None) -> str:
    rows = bundle_rows(manifest, folder)
    heading = manifest.title
    if any(row.latency_ms for row in rows):
        heading += f" on {manifest.machine}"
        heading += f", threads: {manifest.threads}" if manifest.threads else ""
    legend = ["* selected"] if any(row.selected for row in rows) else []
    return "\n".join([heading, "", rows_text(rows), "", *legend, *bundle_notes(manifest)]).rstrip()


def bundle_notes(manifest: Manifest) -> list[str]:
    notes = []
    for candidate in filter(manifest.is_selected, manifest.kept):
        if note := loss_note(candidate):
            notes.append(note)
        if candidate.latency and candidate.latency.noisy and not manifest.busy:
            notes.append(f"{candidate.key}: timings were too noisy to rank close candidates")
    return notes + manifest.notes


def loss_note(candidate: Candidate) -> str | None:
    accuracy = candidate.accuracy
    if not accuracy or accuracy.top1_loss is None or accuracy.top1_loss_interval is None:
        return None
    low, high = (100 * bound for bound in accuracy.top1_loss_interval)
    return (
        f"{candidate.key}: top-1 loss {100 * accuracy.top1_loss:.1f} points "
        f"(95% interval {low:.1f} to {high:.1f}, {accuracy.samples} images)"
    )


def cells(rows: Sequence[Row]) -> tuple[list[str], list[bool], list[list[str]]]:
    """The headings, whether each column is numeric, and the rows; empty columns are left out."""
    shown = [name for name in COLUMNS if any(getattr(row, name) is not None for row in rows)]
    body = [[_cell(row, name) for name in shown] for row in rows]
    return [COLUMNS[name][0] for name in shown], [bool(COLUMNS[name][1]) for name in shown], body


def rows_text(rows: Sequence[Row]) -> str:
    headings, numeric, body = cells(rows)
    return aligned([headings, *body], numeric)


def _cell(row: Row, name: str) -> str:
    value = getattr(row, name)
    if value is None:
        return "-"
    suffix = {"model": " *" * row.selected, "speedup": "x"}.get(name, "")
    return format(value, COLUMNS[name][1]) + suffix
