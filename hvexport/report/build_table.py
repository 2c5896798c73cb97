"""The table and the notes that describe a build."""

from pathlib import Path

from hvexport.runtime.bundle.manifest import Manifest
from hvexport.runtime.table import Row, accuracy_notes, candidate_row, table_of
from hvexport.runtime.text import Part


def bundle_rows(manifest: Manifest, folder: Path | None) -> list[Row]:
    """A row for the reference and each candidate. Sizes need `folder`; a failed build has none."""
    reference = manifest.reference
    rows = [Row(reference.name, "fp32", "reference")]
    rows[0].show_metrics(reference.metrics)
    rows[0].size_mb = reference.size_bytes / 1e6 if reference.size_bytes else None
    rows[0].latency_ms = reference.latency.p50_ms if reference.latency else None
    for candidate in manifest.candidates:
        rows.append(candidate_row(candidate, folder))
        rows[-1].selected = manifest.is_selected(candidate)
    for row in () if manifest.source.trained else rows:
        row.show_metrics({})
    for row in rows if reference.latency and not manifest.busy else ():
        row.speedup = rows[0].latency_ms and row.latency_ms and rows[0].latency_ms / row.latency_ms
    return rows


def bundle_parts(manifest: Manifest, folder: Path | None) -> list[Part]:
    rows = bundle_rows(manifest, folder)
    heading = manifest.title
    if any(row.latency_ms for row in rows):
        heading += f" on {manifest.machine}"
        heading += f", threads: {manifest.threads}" if manifest.threads else ""
    legend = ["* marks the selected candidate of each target"] * any(row.selected for row in rows)
    return [heading, *bundle_notes(manifest), *legend, "", table_of(rows)]


def bundle_notes(manifest: Manifest) -> list[str]:
    noisy = [
        candidate.key
        for candidate in filter(manifest.is_selected, manifest.kept)
        if candidate.latency and candidate.latency.noisy and not manifest.busy
    ]
    # FP32 equals the reference, so its limits and intervals would say nothing.
    reduced = [candidate for candidate in manifest.kept if candidate.precision != "fp32"]
    noise = [f"{', '.join(noisy)}: timings were too noisy to rank close candidates"] * bool(noisy)
    return accuracy_notes(manifest, reduced) + noise + manifest.notes
