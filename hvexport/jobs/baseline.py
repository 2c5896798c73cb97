"""Baselines: the few figures of a build that a later build is held to."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import onnx
import onnx_ir as ir

from hvexport.graph.census import Census
from hvexport.jobs.sketch import OutputSketch, Sketch
from hvexport.jobs.verdicts import STORED_NOISE
from hvexport.runtime.bundle import PORTABLE, Bundle
from hvexport.runtime.errors import InputError
from hvexport.runtime.machine import Machine, this_machine
from hvexport.runtime.manifest import Candidate, TensorSpec
from hvexport.runtime.records import from_json, read_versioned, significant, to_json, write_whole
from hvexport.runtime.sessions import Array

FORMAT, FORMAT_VERSION = "hvexport-baseline", 2

_PACKAGES = "hvexport torch torchvision timm onnx onnx-ir onnxscript onnxsim pillow"
_NOT_OPERATORS = ("Const", "Parameter", "Result")


@dataclass
class Graph:
    nodes: int
    transposes: int
    rank: int
    size_bytes: int


@dataclass
class Figures:
    """One candidate's. One that missed the budget has a reason, and only its tuning."""

    tuning: dict[str, Any]
    rejected: str | None = None
    graph: Graph | None = None
    checked: str | None = None
    error: float | None = None
    int8_share: float | None = None
    float_layers: list[str] | None = None
    speedup: float | None = None
    """Over the plain export, in the same race."""


@dataclass
class Baseline:
    model: str
    weights_hash: str
    machine: Machine
    threads: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    values: dict[str, Sketch]
    probe: Sketch
    """Of the seeded input that gave `values`."""
    portable: Graph
    candidates: dict[str, Figures] = field(default_factory=dict)
    preprocessing: str | None = None
    channel_values: dict[str, OutputSketch] = field(default_factory=dict)
    """In place of `values`, for the outputs that are not class scores."""
    labels: list[str] | None = None
    """The class names. None in version 1, which did not record them."""

    @property
    def tuning(self) -> dict[str, dict[str, Any]]:
        return {key: figures.tuning for key, figures in self.candidates.items()}


def describe_bundle(bundle: Bundle) -> Baseline:
    """All but the speed-ups, which may take more than one build to settle."""
    manifest, feeds, outputs = bundle.manifest, bundle.samples()[0][0], seeded_outputs(bundle)
    others = {name: own for name, own in outputs.items() if name not in manifest.scores}
    return Baseline(
        manifest.title,
        manifest.source.weights_hash,
        replace(manifest.machine, versions=installed_versions()),
        min(manifest.threads or manifest.machine.cores, manifest.machine.cores),
        {spec.name: _signature(spec) for spec in manifest.inputs},
        {spec.name: _signature(spec) for spec in manifest.outputs},
        {name: Sketch.of(outputs[name][0]) for name in manifest.scores},
        Sketch.of(feeds[manifest.inputs[0].name]),
        _graph([bundle.path(PORTABLE)]),
        {item.key: _figures(bundle, item) for item in manifest.candidates if item.name != "plain"},
        None if manifest.preprocessing is None else str(manifest.preprocessing),
        {name: OutputSketch.of(own) for name, own in others.items() if any(x.size for x in own)},
        manifest.labels or [],
    )


def seeded_outputs(bundle: Bundle) -> dict[str, list[Array]]:
    """The source model's outputs for the seeded noise that opens a bundle's stored inputs."""
    samples = bundle.samples()[:STORED_NOISE]
    return {name: [outputs[name] for _, outputs in samples] for name in samples[0][1]}


def installed_versions() -> dict[str, str]:
    versions = this_machine().versions
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return dict(sorted(versions.items()))


def read_baseline(path: Path) -> Baseline:
    cure = "run `hvexport check --update` on its recipe, and commit the file"
    if not path.is_file():
        raise InputError(f"there is no baseline {path}: {cure}")
    try:
        return from_json(Baseline, read_versioned(path, FORMAT, FORMAT_VERSION), str(path))
    except InputError as error:
        raise InputError(f"{error}; to write it anew, {cure}") from error


def write_baseline(baseline: Baseline, path: Path) -> None:
    data = {"format": FORMAT, "format_version": FORMAT_VERSION} | to_json(baseline)
    write_whole(path, f"{_lines(data, '')}\n".encode())


def _lines(value: Any, indent: str) -> str:
    """JSON with one fact a line, so that a diff shows what changed and little else."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        items = [f"{json.dumps(k)}: {_lines(v, inner)}" for k, v in value.items() if v is not None]
        return f"{{\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], str):
        return json.dumps(value, indent=2).replace("\n", f"\n{indent}")
    return json.dumps(value)


def _signature(spec: TensorSpec) -> str:
    return f"{spec.dtype}[{', '.join(map(str, spec.shape))}]"


def _figures(bundle: Bundle, candidate: Candidate) -> Figures:
    figures = Figures(candidate.tuning, candidate.rejected)
    if candidate.rejected is not None:
        return figures
    # An engine's size depends on the GPU, and on whether TensorRT is installed at all.
    figures.graph = _graph([bundle.path(f) for f in candidate.files if not f.endswith(".engine")])
    figures.checked = candidate.checked
    if candidate.precision != "fp32":
        error = candidate.accuracy.error if candidate.accuracy else candidate.stored_error
        figures.error = None if error is None else significant(error, 3)
    if candidate.precision == "int8":
        figures.int8_share = round(candidate.int8_share, 3)
        figures.float_layers = [
            item.module for item in candidate.layers if item.precision != "int8"
        ]
    return figures


def _graph(files: list[Path]) -> Graph:
    """Of the files as saved: what a runtime compiles them to depends on the CPU."""
    size = sum(file.stat().st_size for file in files)
    if files[0].suffix == ".onnx":
        census = Census.of(ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(files[0]))))
        return Graph(census.nodes, census.transposes, census.rank, size)
    layers = ElementTree.parse(files[0]).iterfind("layers/layer")
    operators = [layer for layer in layers if layer.get("type") not in _NOT_OPERATORS]
    ranks = [len(port.findall("dim")) for op in operators for port in op.iterfind("output/port")]
    transposes = sum(operator.get("type") == "Transpose" for operator in operators)
    return Graph(len(operators), transposes, max(ranks, default=0), size)
