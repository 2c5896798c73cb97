"""Judging a bundle's files again, on this machine and on new photos."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hvexport.runtime.availability import first_runnable, portable, runnable
from hvexport.runtime.bundle import PORTABLE, Bundle, Sample
from hvexport.runtime.dataset import Samples, SampleSource, open_samples
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.judging import compare
from hvexport.runtime.manifest import Candidate, Manifest
from hvexport.runtime.metrics import Accuracy, Comparison, nothing_found, too_few_note
from hvexport.runtime.parity import stored_parity
from hvexport.runtime.progress import log
from hvexport.runtime.sessions import TARGETS, Session, SessionError
from hvexport.runtime.table import Row, candidate_row, loss_note, rows_text
from hvexport.runtime.tensors import InputSpec


@dataclass
class Verification:
    """Each of `candidates` holds the accuracy found now. `passed` speaks of those alone."""

    model: str
    passed: bool
    reference_error: float
    """Of `model.onnx`, against the outputs that PyTorch gave for the stored inputs."""
    reference_top1: float | None
    candidates: list[Candidate]
    skipped: dict[str, str]
    rows: list[Row]
    notes: list[str]

    def __str__(self) -> str:
        return "\n".join([self.model, "", rows_text(self.rows), "", *self.notes])


def verify(
    bundle: str | os.PathLike[str],
    val: "SampleSource | None" = None,
    *,
    targets: Sequence[str] = (),
    threads: int | None = None,
    device: str | None = None,
    provider: str | None = None,
) -> Verification:
    """Check every file's hash, `model.onnx` against the stored outputs, and each candidate
    against `model.onnx` on `val`. Without `val`, on the stored inputs alone."""
    opened = Bundle(bundle)
    opened.check_files()
    manifest, stored = opened.manifest, opened.samples()
    here = runnable(opened, targets, device, provider)
    kept = opened.candidates(here.devices)
    samples = None if val is None else _open_val(val, manifest, stored[0], kept)

    if samples is None:
        empty = [name for name in stored[0][1] if not any(own[name].size for _, own in stored)]
        _require_values(empty, manifest, "the stored inputs")
    stand_in = portable(first_runnable(TARGETS))
    reference = opened.open(stand_in, threads, timed=False)
    parity = stored_parity(reference, stand_in, stored, manifest.budget, manifest.stored_scores)
    if not parity.passed:
        raise CheckFailed(f"{PORTABLE} does not give the stored outputs: {parity.failures[0]}")

    sessions, found = {}, {}
    for candidate in kept:
        log.info("loading %s", candidate.key)
        try:
            session = opened.open(candidate, threads, here.devices[candidate.target], timed=False)
            found[candidate.key] = stored_parity(
                session, candidate, stored, manifest.budget, manifest.stored_scores
            )
            sessions[candidate.key] = session
        except SessionError as error:
            found[candidate.key] = Accuracy(float("inf"), 0, failures=[str(error)])
    if samples is not None:
        comparisons = _compare(reference, sessions, samples, manifest, stored[0])
        for comparison in comparisons.values():
            _require_values(comparison.empty_outputs, manifest, "these images")
        for item in kept:
            if item.key in comparisons:
                found[item.key] = comparisons[item.key].verdict(item.precision, manifest.budget)

    judged = [replace(item, accuracy=found[item.key], latency=None, layers=[]) for item in kept]
    for item in judged:
        # The stored inputs show that a file still does what it did, not that this was good.
        if samples is not None or item.checked != "unchecked":
            item.checked = "run"
    result = _result(manifest, opened.folder, parity.error, judged, here.skipped)
    result.notes.append(
        f"judged against {PORTABLE} on {len(samples)} samples"
        if samples is not None
        else "judged on the stored inputs alone: give --val for agreement and top-1"
    )
    return result


def _require_values(empty: Sequence[str], manifest: Manifest, inputs: str) -> None:
    varying = {s.name for s in manifest.outputs if not all(isinstance(n, int) for n in s.shape)}
    if name := next((name for name in empty if name in varying), None):
        raise nothing_found(f"{name} is empty for all of {inputs}")


def _has_classes(manifest: Manifest) -> bool:
    return manifest.source.trained and bool(manifest.scores)


def _open_val(
    val: SampleSource, manifest: Manifest, stored: Sample, kept: Sequence[Candidate]
) -> Samples:
    inputs = [
        InputSpec(s.name, stored[0][s.name].shape, s.dtype, s.batched) for s in manifest.inputs
    ]
    samples = open_samples(val, inputs, manifest.preprocessing, manifest.labels)
    needed = manifest.budget.min_samples
    approximate = any(candidate.precision != "fp32" for candidate in kept)
    if approximate and _has_classes(manifest) and len(samples) < needed:
        raise InputError(f"{len(samples)} photos are too few to judge agreement: give {needed}")
    return samples


def _compare(
    reference: Session,
    sessions: dict[str, Session],
    samples: Samples,
    manifest: Manifest,
    stored: Sample,
) -> dict[str, Comparison]:
    labels, classes = None, _has_classes(manifest)
    if classes:
        labels = samples.class_indices(stored[1][manifest.scores[0]].shape[-1], manifest.labels)
    return compare(
        reference.run,
        {key: session.run for key, session in sessions.items()},
        samples,
        manifest.batch,
        exact={c.key: manifest.budget.fp32_error for c in manifest.kept if c.precision == "fp32"},
        scores=manifest.scores,
        classes=classes,
        labels=labels,
    )


def _result(
    manifest: Manifest, folder: Path, error: float, judged: list[Candidate], skipped: dict[str, str]
) -> Verification:
    accuracies = [item.accuracy for item in judged if item.accuracy]
    top1 = next((a.reference_top1 for a in accuracies if a.reference_top1 is not None), None)
    size = (folder / PORTABLE).stat().st_size / 1e6
    rows = [Row(PORTABLE, "fp32", "reference", size_mb=size, error=error, top1=top1)]
    for item in judged:
        rows.append(replace(candidate_row(item, folder, None), selected=manifest.is_selected(item)))
    rows += [
        Row(item.key, item.shown_precision, "not run")
        for item in manifest.kept
        if item.target in skipped
    ]
    notes = ["* selected"] * any(row.selected for row in rows)
    notes += filter(None, map(loss_note, filter(manifest.is_selected, judged)))
    notes += {too_few_note(accuracy, manifest.budget) or "" for accuracy in accuracies} - {""}
    notes += [f"{target} was not run: {reason}" for target, reason in skipped.items()]
    passed = all(accuracy.passed for accuracy in accuracies)
    return Verification(manifest.title, passed, error, top1, judged, skipped, rows, notes)
