"""Baselines: the metrics of a build against which later builds are checked."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from hvexport.build.stored_inputs import STORED_NOISE
from hvexport.export.fingerprint import Fingerprint, OutputFingerprint
from hvexport.graph.statistics import GraphStatistics
from hvexport.runtime.backends.base import ENGINE
from hvexport.runtime.bundle.folder import PORTABLE, Bundle
from hvexport.runtime.bundle.manifest import Candidate, KernelCounts
from hvexport.runtime.errors import InputError
from hvexport.runtime.formats import BASELINE_FORMAT
from hvexport.runtime.machine import Machine, this_machine
from hvexport.runtime.records import (
    dumps_by_line,
    from_json,
    significant,
    to_json,
    write_atomically,
)
from hvexport.runtime.tensor_spec import Array
from hvexport.targets.base import onnx_statistics
from hvexport.targets.registry import TARGETS

_PACKAGES = "hvexport torch torchvision timm onnx onnx-ir onnxscript onnxsim pillow"


@dataclass
class Graph:
    nodes: int
    transposes: int
    rank: int
    size_bytes: int


@dataclass
class CandidateMetrics:
    """A candidate that missed the budget has only `tuning` and `rejected`."""

    tuning: dict[str, Any]
    rejected: str | None = None
    graph: Graph | None = None
    checked: str | None = None
    error: float | None = None
    int8_share: float | None = None
    float_layers: list[str] | None = None
    speedup: float | None = None
    """Over the unoptimized export, in the same interleaved benchmark."""
    kernel_counts: KernelCounts | None = None


@dataclass
class Baseline:
    model: str
    weights_hash: str
    machine: Machine
    threads: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    values: dict[str, Fingerprint]
    probe: Fingerprint
    """The fingerprint of the seeded input that gave `values`."""
    portable: Graph
    candidates: dict[str, CandidateMetrics] = field(default_factory=dict)
    preprocessing: str | None = None
    channel_values: dict[str, OutputFingerprint] = field(default_factory=dict)
    """In place of `values`, for the outputs that are not class scores."""
    labels: list[str] | None = None
    """The class names. None in version 1, which did not record them."""
    task: str | None = None

    @property
    def tuning(self) -> dict[str, dict[str, Any]]:
        return {key: metrics.tuning for key, metrics in self.candidates.items()}


def describe_bundle(bundle: Bundle) -> Baseline:
    """The bundle's baseline without the speed-ups, which may take a second build to measure."""
    manifest, feeds, outputs = bundle.manifest, bundle.samples()[0][0], seeded_outputs(bundle)
    others = {name: own for name, own in outputs.items() if name not in manifest.task.scores}
    return Baseline(
        manifest.title,
        manifest.source.weights_hash,
        replace(manifest.machine, versions=installed_versions()),
        min(manifest.threads or manifest.machine.cores, manifest.machine.cores),
        {spec.name: str(spec) for spec in manifest.inputs},
        {spec.name: str(spec) for spec in manifest.outputs},
        {name: Fingerprint.of(outputs[name][0]) for name in manifest.task.scores},
        Fingerprint.of(feeds[manifest.inputs[0].name]),
        _graph(onnx_statistics(bundle.path(PORTABLE)), [bundle.path(PORTABLE)]),
        {
            item.key: _candidate_metrics(bundle, item)
            for item in manifest.candidates
            if not item.is_unoptimized
        },
        None if manifest.preprocessing is None else str(manifest.preprocessing),
        {
            name: OutputFingerprint.of(own)
            for name, own in others.items()
            if any(x.size for x in own)
        },
        manifest.labels or [],
        str(replace(manifest.task, doubt=None)),
    )


def seeded_outputs(bundle: Bundle) -> dict[str, list[Array]]:
    """The source model's outputs for the seeded noise at the start of the stored inputs."""
    samples = bundle.samples()[:STORED_NOISE]
    return {name: [outputs[name] for _, outputs in samples] for name in samples[0][1]}


def installed_versions() -> dict[str, str]:
    versions = this_machine().versions
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return dict(sorted(versions.items()))


def read_baseline(path: Path) -> Baseline:
    hint = "run `hvexport check --update` on its recipe, and commit the file"
    if not path.is_file():
        raise InputError(f"there is no baseline {path}: {hint}")
    try:
        return from_json(Baseline, BASELINE_FORMAT.read(path), str(path))
    except InputError as error:
        raise InputError(f"{error}; to rewrite it, {hint}") from error


def write_baseline(baseline: Baseline, path: Path) -> None:
    data = BASELINE_FORMAT.header | to_json(baseline)
    write_atomically(path, f"{dumps_by_line(data)}\n".encode())


def _candidate_metrics(bundle: Bundle, candidate: Candidate) -> CandidateMetrics:
    metrics = CandidateMetrics(candidate.tuning, candidate.rejected)
    if candidate.rejected is not None:
        return metrics
    # An engine's size depends on the GPU, and on whether TensorRT is installed at all.
    files = [file for file in candidate.model_files(bundle.path) if file.role != ENGINE]
    statistics = TARGETS[candidate.target].statistics(files)
    metrics.graph = _graph(statistics, [Path(str(file.content)) for file in files])
    metrics.checked, metrics.kernel_counts = candidate.checked, candidate.kernel_counts
    if candidate.precision != "fp32":
        error = candidate.accuracy.error if candidate.accuracy else candidate.stored_error
        metrics.error = None if error is None else significant(error, 3)
    if candidate.precision == "int8":
        metrics.int8_share = round(candidate.int8_share, 3)
        metrics.float_layers = [
            item.module for item in candidate.layers if item.precision != "int8"
        ]
    return metrics


def _graph(statistics: GraphStatistics, files: list[Path]) -> Graph:
    size = sum(file.stat().st_size for file in files)
    return Graph(statistics.nodes, statistics.transposes, statistics.rank, size)
