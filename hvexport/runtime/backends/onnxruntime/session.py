"""Running a model on ONNX Runtime."""

import json
import statistics
import tempfile
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from hvexport.runtime.backends.base import SessionOptions
from hvexport.runtime.backends.memory_files import memory_file
from hvexport.runtime.backends.onnxruntime.placement import cpu_fallback
from hvexport.runtime.backends.session import (
    CpuFallback,
    Kernel,
    Session,
    as_session_error,
    session_error,
)
from hvexport.runtime.errors import HvexportError, InputError
from hvexport.runtime.machine import usable_cores
from hvexport.runtime.tensor_spec import Array

VERSION = ort.__version__
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_RELEASE = tuple(map(int, VERSION.split(".")[:2]))
_NO_SPINNING = {"session.intra_op.allow_spinning": "0"}
_ENUMS = {
    "graph_optimization_level": ort.GraphOptimizationLevel,
    "execution_mode": ort.ExecutionMode,
    "execution_order": ort.ExecutionOrder,
}
_PRECISIONS = {"uint8": "int8", "int8": "int8", "float16": "fp16", "bfloat16": "bf16"}


def devices() -> list[str]:
    # The Azure provider calls a remote endpoint, so it is not a device.
    return [name for name in ort.get_available_providers() if not name.startswith("Azure")]


def precisions(provider: str) -> list[str]:
    """Our INT8 graphs use integer operators that only the CPU provider has kernels for."""
    return {CPU: ["fp32", "int8"], CUDA: ["fp32", "fp16"]}.get(provider, ["fp32"])


def starts(provider: str) -> bool:
    """A build lists each of its providers, even one whose hardware or libraries are missing."""
    from onnxruntime.datasets import get_example

    try:
        OnnxRuntimeSession(Path(get_example("sigmoid.onnx")), SessionOptions(1, device=provider))
    except HvexportError:
        return False
    return True


class OnnxRuntimeSession(Session):
    """Settings are `SessionOptions` attributes (enumerations by member name), configuration
    entries (any key with a dot in it) and `disabled_optimizers`, a list of names."""

    def __init__(
        self, model: Path | bytes, request: SessionOptions, plugin: Path | None = None
    ) -> None:
        threads, settings, profile = request.threads, dict(request.settings), request.profile
        provider = _provider(request.device)
        self._profiled_model = model if profile else b""
        disabled = set(settings.pop("disabled_optimizers", ()))
        if _RELEASE < (1, 19):  # it aborts the process on a LayerNormalization that has no bias
            disabled.add("AttentionFusion")
        options = _options(settings | ({} if request.timed else _NO_SPINNING))
        # By default ONNX Runtime counts the host's cores, ignoring affinity and container limits.
        options.intra_op_num_threads = threads or usable_cores()
        # Only a profile shows which provider ran each node, so the first run is profiled.
        self._checks_placement = provider != CPU and not profile
        self._placement_lock = threading.Lock()
        if profile or self._checks_placement:
            self._scratch = tempfile.TemporaryDirectory(prefix="hvexport-")
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(self._scratch.name, "profile"))
        with as_session_error("ONNX Runtime cannot load the model"):
            if plugin:
                options.register_custom_ops_library(memory_file(plugin.read_bytes()))
            self._session = ort.InferenceSession(
                model,
                options,
                [provider],
                [_provider_options(provider)],
                disabled_optimizers=disabled,
                enable_fallback=False,
            )
        self._session.disable_fallback()
        self._session._model_bytes = None  # a second copy of the weights, kept only for a fallback
        if self._session.get_providers()[0] != provider:
            raise InputError(f"{provider} did not start: check its driver and libraries")
        if plugin and provider != CPU:
            self.cpu_fallback = CpuFallback("a plugin runs only on the CPU", is_main_work=True)
        self.input_names = [value.name for value in self._session.get_inputs()]
        self.output_names = [value.name for value in self._session.get_outputs()]
        self.facts = {
            "version": ort.__version__,
            "device": provider,
            "threads": options.intra_op_num_threads,
        }

    def infer(self, inputs: Sequence[Array]) -> Sequence[Array]:
        feeds = dict(zip(self.input_names, inputs, strict=True))
        try:
            outputs: list[Array] = self._session.run(self.output_names, feeds)
        except Exception as error:
            raise session_error("ONNX Runtime cannot run the model", error) from error
        if self._checks_placement:
            self._check_placement()
        return outputs

    def _check_placement(self) -> None:
        with self._placement_lock:
            if self._checks_placement:
                self._checks_placement = False
                ran = {event["name"]: event["args"] for event in self._end_profiling()}
                nodes = ((details["op_name"], details["provider"]) for details in ran.values())
                self.cpu_fallback = self.cpu_fallback or cpu_fallback(self.facts["device"], nodes)

    def _end_profiling(self) -> list[dict[str, Any]]:
        """An event for each run of each kernel."""
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        self._scratch.cleanup()
        return [event for event in events if event["name"].endswith("_kernel_time")]

    def profile(self, feeds: Mapping[str, Array], runs: int = 10) -> list[Kernel]:
        for _ in range(runs):
            self.run(feeds)
        times: dict[tuple[str, str, str], list[float]] = defaultdict(list)
        for event in self._end_profiling():
            name, details = event["name"].removesuffix("_kernel_time"), event["args"]
            times[name, details["op_name"], _precision(details)].append(event["dur"] / 1e3)
        model = self._profiled_model
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
        return [
            Kernel(_node_name(name, content), op, precision, statistics.median(ms))
            for (name, op, precision), ms in times.items()
        ]


def _provider(device: str | None) -> str:
    for name in devices():
        if (device or CPU).lower() in (name.lower(), name.removesuffix(CPU[3:]).lower()):
            return name
    raise InputError(
        f"ONNX Runtime has no provider {device!r} here, only {', '.join(devices())}: "
        "choose one of those, or install the build that has it"
    )


def _provider_options(provider: str) -> dict[str, str]:
    """CUDA's default, TF32, keeps only 10 bits of each FP32 operand's mantissa."""
    return {"use_tf32": "0"} if provider == CUDA and _RELEASE >= (1, 18) else {}


def _options(settings: Mapping[str, Any]) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    for key, value in settings.items():
        if "." in key:
            options.add_session_config_entry(key, str(value))
        elif hasattr(options, key):
            setattr(options, key, getattr(_ENUMS[key], value) if key in _ENUMS else value)
        else:
            raise InputError(f"ONNX Runtime {ort.__version__} has no session option {key!r}")
    return options


def _node_name(kernel: str, model: bytes) -> str:
    """The ONNX node name for a kernel. NCHWc kernels are named after their output tensor instead.

    A device has no ONNX parser, so this searches the protobuf bytes, in which a node's name (tag
    0x1a) follows its output (tag 0x12).
    """
    tensor, blocked, _ = kernel.partition("_nchwc")
    output = tensor.encode()
    if not blocked or len(output) > 127:
        return kernel
    marker = b"\x12%c%b\x1a" % (len(output), output)
    start = model.find(marker) + len(marker)
    if start < len(marker) or model[start] > 127:
        return kernel
    return model[start + 1 : start + 1 + model[start]].decode(errors="replace")


def _precision(details: Mapping[str, Any]) -> str:
    # These count as INT8, but the profile omits prepacked weights and lists only a float input.
    if details["op_name"] in ("DynamicQuantizeMatMul", "QuantizeLinear", "DynamicQuantizeLinear"):
        return "int8"
    first = next((dtype for value in details["input_type_shape"] for dtype in value), "")
    return _PRECISIONS.get(first, "fp32")
