"""Running a model on OpenVINO."""

import os
import re
import statistics
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from hvexport.runtime.backends.base import SessionOptions
from hvexport.runtime.backends.memory_files import memory_file
from hvexport.runtime.backends.openvino.int8_share import int8_share
from hvexport.runtime.backends.session import Kernel, Session, as_session_error, session_error
from hvexport.runtime.errors import InputError
from hvexport.runtime.tensor_spec import Array

VERSION = ov.__version__.split("-")[0]
HINT = "INFERENCE_PRECISION_HINT"
_PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "u8": "int8", "i8": "int8"}


@cache
def core() -> Any:
    return ov.Core()


def core_with(extension: Path) -> Any:
    """A core of its own, so that no other model can reach the extension's operations."""
    own = ov.Core()
    own.add_extension(memory_file(extension.read_bytes()))
    return own


def devices() -> list[str]:
    return list(core().available_devices)


def precisions(device: str = "CPU") -> list[str]:
    """The precisions that `device` has native kernels for."""
    offered = core().get_property(device, "OPTIMIZATION_CAPABILITIES")
    # OpenVINO still reports 16-bit support under an ISA cap that forbids it, and then crashes.
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() if device == "CPU" else ""
    if re.fullmatch("SSE41|AVX|AVX2|AVX2_VNNI|AVX512_CORE|AVX512_CORE_VNNI", cap):
        offered = set(offered) - {"FP16", "BF16"}
    return [name for name in ("fp32", "fp16", "bf16", "int8") if name.upper() in offered]


def cpu_properties(settings: Mapping[str, Any], threads: int | None) -> dict[str, Any]:
    """The properties that a model is compiled with. Other devices get those that they support."""
    chosen = {"PERFORMANCE_HINT": "LATENCY", HINT: "f32", **settings}
    return chosen | ({"INFERENCE_NUM_THREADS": threads} if threads else {})


class OpenVinoSession(Session):
    """Takes ONNX or IR. Settings are properties of `compile_model`; floats are true f32 unless
    they set `INFERENCE_PRECISION_HINT` to a type that the device has."""

    def __init__(
        self, model: Path | bytes, request: SessionOptions, extension: Path | None = None
    ) -> None:
        threads, settings, profile = request.threads, request.settings, request.profile
        device = _device(request.device)
        config = cpu_properties(settings, threads) | {"PERF_COUNT": profile}
        if config[HINT] != "f32" and _precision(str(config[HINT])) not in precisions(device):
            config[HINT] = "f32"
        if device != "CPU":
            supported = core().get_property(device, "SUPPORTED_PROPERTIES")
            config = {key: value for key, value in config.items() if key in supported}
            if device.startswith("NPU"):
                config[HINT] = "f16"  # its only float type; the candidate's tolerance is unchanged
        with as_session_error(f"OpenVINO cannot load the model on {device}"):
            own = core_with(extension) if extension else core()
            self._compiled = own.compile_model(own.read_model(model), device, config)
        self._read_model = partial(own.read_model, model)
        self._request = self._compiled.create_infer_request()
        self._has_extension = extension is not None
        self._busy = threading.Lock()
        self.output_names = [_name(port) for port in self._compiled.outputs]
        self.input_names = [_name(port, self.output_names) for port in self._compiled.inputs]
        self.facts = {
            "version": VERSION,
            "device": device,
            "float_precision": _precision(self._compiled.get_property(HINT).to_string()),
        }
        if device == "CPU":
            self.facts["threads"] = self._compiled.get_property("INFERENCE_NUM_THREADS")

    def infer(self, inputs: Sequence[Array]) -> Sequence[Array]:
        request = self._request
        with self._busy:
            try:
                for index, array in enumerate(inputs):
                    if not array.flags.carray:  # only writeable, dense memory can be shared
                        array = np.array(array, order="C")
                    request.set_input_tensor(index, ov.Tensor(array, shared_memory=True))
                return request.infer().to_tuple()  # type: ignore[no-any-return]
            except RuntimeError as error:
                raise session_error("OpenVINO cannot run the model", error) from error

    def int8_share(self, feeds: Mapping[str, Array]) -> float | None:
        if self._has_extension:  # its layers are hidden from OpenVINO, and never fall back
            return None
        try:
            model = self._read_model()
            if model.is_dynamic():
                shapes = (ov.PartialShape(list(feeds[name].shape)) for name in self.input_names)
                model.reshape(dict(enumerate(shapes)))
            return int8_share(model, self._compiled.get_runtime_model())
        except RuntimeError:  # not every device can show its compiled graph
            return None

    def profile(self, feeds: Mapping[str, Array], runs: int = 10) -> list[Kernel]:
        for _ in range(3):
            self.run(feeds)
        times: dict[tuple[str, str], list[float]] = defaultdict(list)
        for _ in range(runs):
            self.run(feeds)
            for step in self._request.profiling_info:
                if step.status == step.Status.EXECUTED:
                    ms = step.real_time.total_seconds() * 1e3
                    times[step.node_name, step.node_type].append(ms)
        graph = self._compiled.get_runtime_model()
        ops = {op.get_friendly_name(): op for op in graph.get_ops()}
        return [
            Kernel(*_describe(name, kind, ops.get(name)), statistics.median(ms))
            for (name, kind), ms in times.items()
        ]


def _describe(name: str, kind: str, op: Any) -> tuple[str, str, str]:
    """A kernel's ONNX nodes, operator and precision. Its own name may be a generated one."""
    if op is None:
        return name, kind, "unknown"
    info = op.get_rt_info()
    nodes = info["originalLayersNames"].astype(str).replace(",", " ")
    return nodes or kind, kind, _precision(info["runtimePrecision"].astype(str))


def _device(device: str | None) -> str:
    name = (device or "CPU").upper()
    # Listing the devices loads every plug-in, which the CPU alone does not need.
    if name == "CPU" or any(name in (found, found.split(".")[0]) for found in devices()):
        return name
    raise InputError(
        f"OpenVINO has no device {device!r} here, only {', '.join(devices())}: "
        "choose one of those, or install the device's driver"
    )


def _name(port: Any, taken: Sequence[str] = ()) -> str:
    """The ONNX name. A tensor also keeps the names of any that were merged into it, such as an
    output that is the input itself."""
    declared = port.get_node().get_friendly_name().split("/sink_port")[0]
    names = port.get_names().difference(taken) or port.get_names()
    return str(declared if declared in names else min(names, default=declared))


def _precision(element_type: str) -> str:
    return _PRECISIONS.get(element_type.lower(), element_type.lower())
