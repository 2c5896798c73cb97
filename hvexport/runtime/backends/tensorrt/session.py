"""Running an engine on an NVIDIA GPU."""

import json
import re
import statistics
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hvexport.runtime.backends.base import SessionOptions
from hvexport.runtime.backends.session import Kernel, Session, SessionError
from hvexport.runtime.backends.tensorrt.cuda import (
    Buffer,
    call,
    create_stream,
    cudart,
    gpu_name,
    gpu_problem,
    owned,
)
from hvexport.runtime.backends.tensorrt.engine import (
    build_engine,
    is_rtx,
    logged_cause,
    logger,
    tensorrt,
    tensorrt_version,
)
from hvexport.runtime.backends.tensorrt.options import EngineOptions
from hvexport.runtime.backends.tensorrt.runtime_cache import RuntimeCache, cache_file
from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log
from hvexport.runtime.records import from_json
from hvexport.runtime.tensor_spec import Array

_PRECISIONS = {"int8": "int8", "bf16|bfloat": "bf16", "fp16|half": "fp16"}
_ANOTHER_GPU_MODEL = "across different models of devices"  # part of a warning of TensorRT's


class EngineMismatch(SessionError):
    """An engine was built for another GPU or another version of TensorRT."""


def devices() -> list[str]:
    tensorrt()
    if problem := gpu_problem():
        raise InputError(f"TensorRT cannot run here: {problem}")
    return [str(index) for index in range(call("cudaGetDeviceCount"))]


class TensorRtSession(Session):
    """Loads an engine, or builds one from ONNX. Settings are `EngineOptions`."""

    def __init__(self, model: Path | bytes, request: SessionOptions, is_engine: bool) -> None:
        settings, profile = dict(request.settings), request.profile
        trt, device = tensorrt(), request.device or "0"
        if device not in devices():
            raise InputError(f"there is no CUDA device {device!r}, only {', '.join(devices())}")
        self._gpu = int(device)
        call("cudaSetDevice", self._gpu)
        if is_engine:
            plan = model if isinstance(model, bytes) else model.read_bytes()
        else:
            log.info("building a TensorRT engine for this GPU")
            options = from_json(EngineOptions, settings, "a TensorRT candidate's settings")
            options = replace(options, compute_capabilities=["current"] * is_rtx(trt))
            plan = self.built_engine = build_engine(model, options)
        self._runtime = trt.Runtime(logger())
        self._cache: RuntimeCache | None = None
        self._load(plan, is_engine)

        names = [self._engine.get_tensor_name(i) for i in range(self._engine.num_io_tensors)]
        modes = {name: self._engine.get_tensor_mode(name) for name in names}
        self.input_names = [name for name in names if modes[name] == trt.TensorIOMode.INPUT]
        self.output_names = [name for name in names if modes[name] == trt.TensorIOMode.OUTPUT]
        self._stream = create_stream(self)
        self._start = owned(self, call("cudaEventCreate"), "cudaEventDestroy")
        self._end = owned(self, call("cudaEventCreate"), "cudaEventDestroy")
        self._use_graph = not profile  # a replayed graph reports no layer times
        self._binding: _Binding | None = None
        self._busy = threading.Lock()
        self.facts = {"version": tensorrt_version(), "device": gpu_name(self._gpu)}

    def infer(self, inputs: Sequence[Array]) -> Sequence[Array]:
        shapes = [array.shape for array in inputs]
        with self._busy:
            call("cudaSetDevice", self._gpu)  # the current device belongs to the calling thread
            is_new = self._binding is None or self._binding.shapes != shapes
            if self._binding is None or is_new:
                self._binding = None  # if `_bind` fails, the old binding is no longer valid
                self._binding = self._bind(shapes)
            binding, stream = self._binding, self._stream
            for buffer, array in zip(binding.inputs, inputs, strict=True):
                np.copyto(buffer.host, array)
                buffer.upload(stream)
            call("cudaEventRecord", self._start, stream)
            if binding.graph is None:
                self._enqueue()
            else:
                call("cudaGraphLaunch", binding.graph, stream)
            call("cudaEventRecord", self._end, stream)
            for buffer in binding.outputs:
                buffer.download(stream)
            call("cudaStreamSynchronize", stream)
            # TensorRT finishes setting up for new shapes in their first run: capture after it.
            if self._use_graph and binding.graph is None:
                self._capture(binding)
            if is_new and self._cache:
                self._cache.save()
            return [buffer.host.copy() for buffer in binding.outputs]

    def compute_ms(self) -> float:
        return float(call("cudaEventElapsedTime", self._start, self._end))

    def profile(self, feeds: Mapping[str, Array], runs: int = 10) -> list[Kernel]:
        trt = tensorrt()
        times: dict[str, list[float]] = defaultdict(list)

        class Profiler(trt.IProfiler):  # type: ignore[name-defined,misc]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                times[layer_name].append(ms)

        self.run(feeds)
        self._context.profiler = self._profiler = Profiler()
        for _ in range(runs):
            self.run(feeds)
        inspector = self._engine.create_engine_inspector()
        inspector.execution_context = self._context
        report = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
        layers = {layer["Name"]: layer for layer in report["Layers"] if isinstance(layer, dict)}
        return [
            _kernel(name, layers.get(name, {}), statistics.median(ms)) for name, ms in times.items()
        ]

    def _load(self, plan: bytes, is_stored: bool) -> None:
        logger().warnings.clear()
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if is_stored and any(_ANOTHER_GPU_MODEL in text for text in logger().warnings):
            raise EngineMismatch("the engine does not suit this GPU: it was built on another model")
        self._context: Any = None
        if self._engine is not None and is_rtx(tensorrt()):
            file = cache_file(plan, gpu_name(self._gpu)) if is_stored else None
            self._cache = RuntimeCache(self._engine, file)
            self._context = self._engine.create_execution_context(self._cache.config)
        elif self._engine is not None:
            self._context = self._engine.create_execution_context()
        if self._context is None:
            raise EngineMismatch(f"the engine does not load on this GPU: {logged_cause()}")

    def _bind(self, shapes: list[tuple[int, ...]]) -> "_Binding":
        for name, shape in zip(self.input_names, shapes, strict=True):
            if not self._context.set_input_shape(name, shape):
                low, _, high = self._engine.get_tensor_profile_shape(name, 0)
                raise InputError(
                    f"the engine takes {name} from {tuple(low)} to {tuple(high)}, not {shape}: "
                    "split the batch, or rebuild with a wider range"
                )
        inputs = [self._allocate(name) for name in self.input_names]
        return _Binding(shapes, inputs, [self._allocate(name) for name in self.output_names])

    def _allocate(self, name: str) -> Buffer:
        shape = tuple(self._context.get_tensor_shape(name))
        if -1 in shape:
            raise SessionError(f"the shape of {name} depends on the data: use another target")
        buffer = Buffer(shape, tensorrt().nptype(self._engine.get_tensor_dtype(name)))
        self._context.set_tensor_address(name, buffer.address)
        return buffer

    def _enqueue(self) -> None:
        if not self._context.execute_async_v3(int(self._stream)):
            raise SessionError(f"TensorRT cannot run the engine: {logged_cause()}")

    def _capture(self, binding: "_Binding") -> None:
        """Record the launches as a CUDA graph. If capture fails, the engine runs without one."""
        mode = cudart().cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        call("cudaStreamBeginCapture", self._stream, mode)
        enqueued = self._context.execute_async_v3(int(self._stream))
        status, graph = cudart().cudaStreamEndCapture(self._stream)
        self._use_graph = self.facts["cuda_graph"] = bool(enqueued and not int(status))
        if self._use_graph:
            launchable = call("cudaGraphInstantiate", graph, 0)
            binding.graph = owned(binding, launchable, "cudaGraphExecDestroy")
        if int(status):
            cudart().cudaGetLastError()  # clears the error
        else:
            call("cudaGraphDestroy", graph)


class _Binding:
    """The buffers and CUDA graph that are reused while the input shapes stay the same."""

    def __init__(
        self, shapes: list[tuple[int, ...]], inputs: list[Buffer], outputs: list[Buffer]
    ) -> None:
        self.shapes, self.inputs, self.outputs = shapes, inputs, outputs
        self.graph: Any = None


def _kernel(name: str, layer: Mapping[str, Any], ms: float) -> Kernel:
    """A fused layer has a generated name, and lists its ONNX nodes in its metadata."""
    tensors = layer.get("Inputs", [])
    # TensorRT 11 splits the "Format/Datatype" field of 10 in two.
    typed = (text for t in tensors for key, text in t.items() if key.lower().endswith("datatype"))
    types = " ".join(typed).lower()
    found = [precision for text, precision in _PRECISIONS.items() if re.search(text, types)]
    precision = found[0] if found else "fp32" if types else "unknown"
    described = f"{layer.get('Metadata', '')} {name}".strip()
    return Kernel(described, layer.get("LayerType", ""), precision, ms)
