"""A model repository for NVIDIA's Triton Inference Server."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hvexport.package.base import Format, Writer
from hvexport.package.choice import for_server
from hvexport.runtime.backends.base import MODEL, WEIGHTS
from hvexport.runtime.backends.onnxruntime.backend import OnnxRuntimeBackend
from hvexport.runtime.backends.openvino.backend import OpenVinoBackend
from hvexport.runtime.backends.tensorrt.backend import TensorRtBackend
from hvexport.runtime.backends.tensorrt.options import EngineOptions
from hvexport.runtime.bundle.manifest import Candidate, Manifest
from hvexport.runtime.errors import InputError
from hvexport.runtime.records import from_json
from hvexport.runtime.tensor_spec import TensorSpec

_MAX_BATCH = EngineOptions.max_batch


@dataclass(frozen=True)
class _Backend:
    """How one of Triton's backends runs a candidate. Each has the name of our target."""

    device: str
    parameters: dict[str, str] = field(default_factory=dict)
    max_batch: int = _MAX_BATCH
    engine_flags: list[str] | None = None
    """The options with which `trtexec` builds the engine, if the server needs one."""


def _onnxruntime(writer: Writer, candidate: Candidate) -> _Backend:
    if candidate.settings:
        writer.notes.append(
            f"Triton cannot set ONNX Runtime's {', '.join(candidate.settings)}, so the model may "
            "be slower than in Python."
        )
    # Only the FP16 file is meant for a GPU. The others use kernels that are for the CPU.
    return _Backend("KIND_AUTO" if candidate.precision == "fp16" else "KIND_CPU")


def _openvino(writer: Writer, candidate: Candidate) -> _Backend:
    # Triton's backend has its own spelling of these hints.
    in_bf16 = "bf16" in candidate.settings.values()
    precision = {"HINT_BF16": "YES"} if in_bf16 else {"INFERENCE_PRECISION_HINT": "fp32"}
    return _Backend("KIND_CPU", {"PERFORMANCE_HINT": "LATENCY", **precision})


def _tensorrt(writer: Writer, candidate: Candidate) -> _Backend:
    options = from_json(EngineOptions, candidate.settings, candidate.key)
    ranges = {
        spec.name: options.shapes.get(spec.name) or _batch_range(spec, options.max_batch)
        for spec in writer.bundle.manifest.inputs
        if any(isinstance(size, str) for size in spec.shape)
    }
    flags = ["--stronglyTyped", "--noTF32"]
    for number, flag in enumerate(("minShapes", "optShapes", "maxShapes") if ranges else ()):
        shapes = (f"{name}:{'x'.join(map(str, own[number]))}" for name, own in ranges.items())
        flags.append(f"--{flag}={','.join(shapes)}")
    writer.notes.append(
        "An engine fits one TensorRT version and one GPU, so build it on the server first, as "
        "README.md shows."
    )
    max_batch = min((largest[0] for *_, largest in ranges.values()), default=0)
    return _Backend("KIND_GPU", max_batch=max_batch, engine_flags=flags)


def _batch_range(spec: TensorSpec[int | str], max_batch: int) -> list[list[int]]:
    """The smallest, usual and largest shape of an input whose only dynamic axis is the batch."""
    sizes = [size for size in spec.shape[1:] if isinstance(size, int)]
    if len(sizes) < len(spec.shape) - 1:
        raise InputError(f"an engine needs the range of {spec.name}'s size: build with --shapes")
    return [[batch, *sizes] for batch in (1, 1, max_batch)]


_BACKENDS: dict[str, Callable[[Writer, Candidate], _Backend]] = {
    OnnxRuntimeBackend.name: _onnxruntime,
    OpenVinoBackend.name: _openvino,
    TensorRtBackend.name: _tensorrt,
}


class TritonRepository(Format):
    name = "triton"
    description = "a model repository for Triton"
    targets = tuple(_BACKENDS)

    def write(self, writer: Writer, target: str | None) -> Candidate:
        manifest, name = writer.bundle.manifest, writer.name
        chosen = for_server(manifest, self)
        backend = _BACKENDS[chosen.target](writer, chosen)
        writer.copy_files(chosen, f"{name}/1", (MODEL, WEIGHTS))
        writer.write_labels(f"{name}/labels.txt")
        max_batch = backend.max_batch if _can_batch(manifest) else 0
        values = {"candidate": chosen, "backend": backend, "max_batch": max_batch}
        labelled = [spec.name for spec in manifest.outputs if _has_labels(spec, manifest)]
        writer.render(f"{name}/config.pbtxt", "servers/config.pbtxt", labelled=labelled, **values)
        writer.render("README.md", "servers/triton.md", **values)
        return chosen


def _can_batch(manifest: Manifest) -> bool:
    """Triton joins requests along the first axis of every input, and splits every output so."""
    first = manifest.inputs[0]
    is_dynamic = first.batched and any(isinstance(size, str) for size in first.shape[:1])
    specs = (*manifest.inputs, *manifest.outputs)
    return is_dynamic and all(spec.shape[:1] == first.shape[:1] for spec in specs)


def _has_labels(spec: TensorSpec[int | str], manifest: Manifest) -> bool:
    """Triton names the largest values of a whole output, which suits one score for each class."""
    is_scores = spec.name in manifest.task.scores and len(spec.shape) <= 2
    return is_scores and spec.shape[-1:] == (len(manifest.labels or ()),)
