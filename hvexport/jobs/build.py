"""`build`: from a model to a bundle of the fastest files that hold the accuracy budget."""

import os
import shutil
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Any

from torch import nn

from hvexport.capture.opening import open_model
from hvexport.capture.source import Source
from hvexport.jobs.build_options import BuildOptions
from hvexport.jobs.candidates import open_candidates, save_candidate
from hvexport.jobs.evidence import Evidence, gather_evidence, probe_input, scaling
from hvexport.jobs.export import default_stem, model_options
from hvexport.jobs.frames import check_takes_frames
from hvexport.jobs.manifest import describe_build, save_portable
from hvexport.jobs.parity import CPU_TARGETS
from hvexport.jobs.portable import make_portable
from hvexport.jobs.racing import time_candidates
from hvexport.jobs.recipe import apply_recipe
from hvexport.jobs.tuning import Tuner
from hvexport.jobs.variants import GRAPH, Workshop
from hvexport.jobs.verdicts import Judge
from hvexport.quantize.probe import probe_activations
from hvexport.quantize.table import table_text
from hvexport.runtime.bundle import TABLE
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.manifest import BASELINE, Candidate, Manifest, Selection, default_candidate
from hvexport.runtime.metrics import PRECISIONS
from hvexport.runtime.staging import Staging, check_destination, stage_bundle
from hvexport.runtime.table import bundle_text
from hvexport.targets import TARGETS, Target

_IMAGES_TO_VERIFY = 2  # the FP32 candidates are validated on all of them later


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
            portable = make_portable(
                source,
                settings.budget,
                targets=[target.name for target in wanted],
                images=evidence.judging if evidence.photos_to_judge else None,
                most_images=_IMAGES_TO_VERIFY,
            )
            workshop = Workshop(portable, evidence, settings, staging.scratch)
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
    candidates, judge = _candidates(workshop, wanted, staging), Judge(workshop)
    workshop.drop_statistics()
    portable = save_portable(workshop, judge, staging)
    rivals = [item for item in candidates if item.rejected != BASELINE]
    judge.give_verdicts(rivals, open_candidates(rivals, staging, options.threads, timed=False))
    manifest = describe_build(workshop, portable, candidates)
    time_candidates(manifest, judge, staging)
    for candidate in candidates:
        if candidate.rejected and candidate.name in (options.named or ("fp32",)):
            raise CheckFailed(
                f"{candidate.key} failed at {judge.cause(candidate)}: {candidate.rejected}."
                f" Nothing was written.\n\n{bundle_text(manifest, None)}"
            )
    for target in wanted:
        _select(manifest, target.name, options)
    quantized = [item for item in candidates if item.precision == "int8"]
    if quantized and source.trained and workshop.evidence.photos_to_learn:
        calibration = workshop.calibration
        calibration.retreats = {item.target: item.tuning["retreat"] for item in quantized}
        probe = probe_activations(calibration.model, calibration.sites, probe_input(source))
        text = table_text(calibration, source.name, source.weights_hash, scaling(source), probe)
        staging.path(TABLE).write_text(text, encoding="utf-8")
    elif workshop.evidence.table is not None:  # it may be the one in the bundle being replaced
        shutil.copyfile(str(options.calibration), staging.path(TABLE))
    return staging.publish(manifest, judge.stored).manifest


def _candidates(
    workshop: Workshop, wanted: dict[Target, list[str]], staging: Staging
) -> list[Candidate]:
    """Tunes and saves each, and lists them by target, with the plain export first."""
    options, tuner, found = workshop.options, Tuner(workshop), list[Candidate]()
    for target in wanted:
        if target.name in CPU_TARGETS and (
            variant := workshop.variant(target, "fp32", {GRAPH: "plain"})
        ):
            found.append(save_candidate("plain", variant, workshop, staging))
            found[-1].rejected = found[-1].rejected or BASELINE
    # INT8 comes last, so that its statistics are not in memory beside two float models.
    for precision, target in product(PRECISIONS, wanted):
        if precision not in wanted[target]:
            continue
        # FP32 is seldom chosen beside a narrower precision, so it is then tuned less.
        thorough = precision != "fp32" or len(wanted[target]) == 1 or options.effort == "high"
        if variant := tuner.choose(target, precision, thorough):
            found.append(save_candidate(precision, variant, workshop, staging))
        elif precision in options.named:
            name = workshop.portable.source.name
            raise InputError(f"{name} has no layer large enough for {precision}")
    return [item for target in wanted for item in found if item.target == target.name]


def _select(manifest: Manifest, target: str, options: BuildOptions) -> None:
    kept = [c for c in manifest.kept if c.target == target]
    eligible = [c for c in kept if c.name in options.named] or kept
    if manifest.busy and all(candidate.latency for candidate in eligible):
        best = default_candidate(eligible)
    elif all(candidate.latency for candidate in eligible):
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
