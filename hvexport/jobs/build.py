"""`build`: from a model to a bundle of the fastest files that hold the accuracy budget."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hvexport.capture.opening import open_model
from hvexport.capture.source import Source
from hvexport.jobs.build_options import BuildOptions
from hvexport.jobs.candidates import Entry, Judge
from hvexport.jobs.evidence import Evidence, gather_evidence, scaling
from hvexport.jobs.export import default_stem, model_options
from hvexport.jobs.frames import check_takes_frames
from hvexport.jobs.manifest import describe_build, save_portable
from hvexport.jobs.parity import CPU_TARGETS
from hvexport.jobs.portable import make_portable
from hvexport.jobs.recipe import apply_recipe
from hvexport.jobs.tuning import Tuner
from hvexport.jobs.variants import GRAPH, Workshop
from hvexport.quantize.table import table_text
from hvexport.runtime.bundle import TABLE
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.manifest import BASELINE, Candidate, Manifest, Selection
from hvexport.runtime.metrics import PRECISIONS
from hvexport.runtime.progress import log
from hvexport.runtime.staging import Staging, check_destination, stage_bundle
from hvexport.runtime.table import bundle_text
from hvexport.runtime.timing import race
from hvexport.targets import TARGETS, Target

_RACE_SECONDS_EACH = {"normal": 1.3, "high": 4.0}


@dataclass(frozen=True)
class Build:
    """The bundle that was written. It also serves as the bundle's path."""

    path: Path
    manifest: Manifest

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return f"{bundle_text(self.manifest, self.path)}\nwrote {self.path}"


def build(
    model: str | Path | nn.Module, output: str | os.PathLike[str] | None = None, **options: Any
) -> Build:
    """Writes a bundle for `model`. `options` are the fields of `BuildOptions` and `ModelOptions`.

    Raises `InputError` or `CheckFailed`, and then leaves `output` as it was.
    """
    model, output, options = apply_recipe(model, output, options)
    own = [item.name for item in fields(BuildOptions)]
    settings = BuildOptions(**{name: options.pop(name) for name in own if name in options})
    if output is not None:
        check_destination(Path(output))
    with open_model(model, model_options(options, own)) as source:
        if settings.uint8_input:
            check_takes_frames(source.preprocessing)
        evidence = gather_evidence(source, settings)
        wanted = _wanted(source, evidence, settings)
        path = Path(f"{default_stem(source)}.bundle" if output is None else output)
        with stage_bundle(path) as staging:
            portable = make_portable(source, settings.budget, targets=[t.name for t in wanted])
            workshop = Workshop(portable, evidence, settings)
            return Build(path, _build(workshop, wanted, staging))


def _wanted(source: Source, evidence: Evidence, options: BuildOptions) -> dict[Target, list[str]]:
    """The precisions to try on each target. FP32 is always one."""
    can_quantize = evidence.photos_to_learn or evidence.table is not None or not source.trained
    can_judge = evidence.photos_to_judge or not source.trained
    if "int8" in options.named and not can_quantize:
        raise InputError("INT8 for trained weights needs photos: give --calibration FOLDER")
    wanted = {}
    for target in (TARGETS[name] for name in options.targets or CPU_TARGETS):
        listed = [p for p in options.named if p in target.writable]
        if options.named and not listed:
            if options.targets:
                raise InputError(
                    f"{target.name} has no {', '.join(options.named)}: "
                    f"it takes {', '.join(target.writable)}"
                )
            evidence.notes.append(f"{target.name} has no {', '.join(options.named)}: left out")
            continue
        if not options.named:
            listed = [p for p in target.native() if (can_quantize if p == "int8" else can_judge)]
        wanted[target] = [p for p in PRECISIONS if p == "fp32" or p in listed]
    if not options.named and not can_quantize:
        evidence.notes.append("for INT8, which is often much faster, give --calibration FOLDER")
    return wanted


def _build(workshop: Workshop, wanted: dict[Target, list[str]], staging: Staging) -> Manifest:
    options, source = workshop.options, workshop.portable.source
    tuner, judge, entries = Tuner(workshop), Judge(workshop, staging), list[Entry]()
    for target, precisions in wanted.items():
        for precision in precisions:
            # FP32 is seldom chosen beside a narrower precision, so it is then tuned less.
            thorough = precision != "fp32" or len(precisions) == 1 or options.effort == "high"
            if (variant := tuner.choose(target, precision, thorough)) is not None:
                entries.append(judge.enter(precision, variant))
            elif precision in options.named:
                raise InputError(f"{source.name} has no layer large enough for {precision}")
    judge.give_verdicts(entries)
    manifest = describe_build(workshop, save_portable(workshop, judge, staging), entries)
    _time(workshop, judge, entries, manifest)
    manifest.notes = list(dict.fromkeys([*manifest.notes, *workshop.notes]))
    for entry in entries:
        if entry.candidate.rejected and entry.candidate.name in (options.named or ("fp32",)):
            raise CheckFailed(
                f"{entry.candidate.key} failed at {judge.cause(entry)}: {entry.candidate.rejected}."
                f" Nothing was written.\n\n{bundle_text(manifest, None)}"
            )
    for target in wanted:
        _select(manifest, target.name, options)
    quantized = [entry.variant for entry in entries if entry.variant.precision == "int8"]
    if quantized and source.trained and workshop.evidence.photos_to_learn:
        calibration = workshop.calibration
        calibration.retreats = {variant.target.name: variant.retreat for variant in quantized}
        text = table_text(calibration, source.name, source.weights_hash, scaling(source))
        staging.path(TABLE).write_text(text, encoding="utf-8")
    elif workshop.evidence.table is not None:  # it may be the one in the bundle being replaced
        shutil.copyfile(str(options.calibration), staging.path(TABLE))
    return staging.publish(manifest, judge.stored).manifest


def _time(workshop: Workshop, judge: Judge, entries: list[Entry], manifest: Manifest) -> None:
    """One race: the source model, each candidate that really ran, and the plain exports."""
    for target in dict.fromkeys(entry.variant.target for entry in list(entries)):
        if target.name in CPU_TARGETS and (
            plain := workshop.variant(target, "fp32", {GRAPH: "plain"})
        ):
            entry = judge.enter("plain", plain)
            entry.candidate.rejected = entry.candidate.rejected or BASELINE
            place = next(i for i, e in enumerate(entries) if e.variant.target is target)
            entries.insert(place, entry)
            manifest.candidates.insert(place, entry.candidate)
    floats = next(workshop.evidence.batches(1))
    feeds, source = judge.as_given(floats), workshop.portable.source
    calls: dict[int | None, Callable[[], object]] = {
        index: partial(entry.session.run, feeds)
        for index, entry in enumerate(entries)
        if entry.session and entry.candidate.facts
    }
    if not calls:
        return
    if source.module is not None and not workshop.portable.captured.keeps_batch:
        calls[None] = partial(source.run, floats)
    log.info("timing")
    with _torch_threads(workshop.options.threads):
        latencies = race(calls, _RACE_SECONDS_EACH[workshop.options.effort] * len(calls))
    manifest.reference.latency = latencies.pop(None, None)
    for index, latency in latencies.items():
        entries[index or 0].candidate.latency = latency


@contextmanager
def _torch_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _select(manifest: Manifest, target: str, options: BuildOptions) -> None:
    kept = [c for c in manifest.kept if c.target == target]
    eligible = [c for c in kept if c.name in options.named] or kept
    if all(candidate.latency for candidate in eligible):
        best = min(eligible, key=_ms)
        if not options.named and best.name != "int8" and any(c.name == "int8" for c in kept):
            manifest.notes.append(f"{target}: INT8 is no faster here, so {best.name} is selected")
    else:
        # At small batches INT8 often loses to FP16 on a GPU, and only the device can tell.
        best = next((c for c in eligible if c.name == "fp16"), eligible[-1])
        manifest.notes.append(f"{target}: nothing was timed; run bench.pyz --select on the device")
    manifest.selected[target] = Selection(best.name, manifest.machine, options.threads)


def _ms(candidate: Candidate) -> float:
    assert candidate.latency is not None
    return candidate.latency.p50_ms
