"""A stand-in for a GPU, which holds the TensorRT runner to NVIDIA's real bindings.

Each CUDA call goes to the real function first, which checks its arguments before it finds no
driver. Each TensorRT member used must exist on the real class. Stream work is put off until the
stream is synchronised, so that reading a result too early shows. It computes the colour model
of `tiny_bundles`, and proves nothing about a real engine's numbers or speed.
"""

import ctypes
import json
from types import SimpleNamespace

import numpy as np
import tensorrt_rtx as trt
from cuda.bindings import runtime as real
from tiny_bundles import colour_scores

from hvexport.runtime.backends.tensorrt.engine import logger

PLAN = b"an engine for the stand-in GPU"
SIMILAR_PLAN = b"an engine for another model with the same compute capability"


class Cuda:
    def __init__(self):
        self.memory, self.queue, self.graphs, self.calls = {}, [], [], []
        self.capturing, self.capturable = False, True
        self.compiled = []  # the shapes for which kernels were compiled, in any session

    def __getattr__(self, name):
        member = getattr(real, name)
        if isinstance(member, type | int):
            return member

        def call(*arguments):
            status, *results = member(*arguments)
            assert status != real.cudaError_t.cudaSuccess
            self.calls.append(name)
            result = getattr(type(self), f"_{name}", lambda *_: 1)(self, *arguments)
            if isinstance(result, real.cudaError_t):
                return (result, *results)
            return (real.cudaError_t.cudaSuccess, *[result] * len(results))

        return call

    def _cudaMalloc(self, size):
        block = ctypes.create_string_buffer(size)
        self.memory[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def _cudaFree(self, address):
        del self.memory[address]

    _cudaMallocHost, _cudaFreeHost = _cudaMalloc, _cudaFree

    def _cudaGetDeviceProperties(self, index):
        properties = real.cudaDeviceProp()
        properties.name = b"Stand-in GPU".ljust(256, b"\0")
        return properties

    def _cudaStreamCreateWithFlags(self, flags):
        self.blocking = not flags & real.cudaStreamNonBlocking
        return 1

    def _cudaMemcpyAsync(self, to, source, size, kind, stream):
        self.queue.append(lambda: ctypes.memmove(to, source, size))

    def _cudaStreamSynchronize(self, stream):
        while self.queue:
            self.queue.pop(0)()

    def _cudaStreamBeginCapture(self, stream, mode):
        assert not self.queue
        assert not self.blocking, "this capture would break other threads' default stream"
        self.capturing = True

    def _cudaStreamEndCapture(self, stream):
        self.graphs.append(self.queue)
        self.queue, self.capturing = [], False
        if not self.capturable:
            return real.cudaError_t.cudaErrorStreamCaptureInvalidated
        return len(self.graphs)

    def _cudaGraphInstantiate(self, graph, flags):
        return graph

    def _cudaGraphLaunch(self, graph, stream):
        self.queue += self.graphs[graph - 1]


class Like:
    """Offers only those of its members that the real class has too."""

    def __init__(self, real_class, **members):
        vars(self).update(_real=real_class)
        for name, member in members.items():
            setattr(self, name, member)

    def __setattr__(self, name, value):
        assert hasattr(self._real, name), f"{self._real.__name__} has no {name}"
        vars(self)[name] = value


def runtime(cuda):
    def deserialize(plan):
        if plan == SIMILAR_PLAN:
            warning = (
                "Using an engine plan file across different models of devices is not supported"
            )
            logger().log(trt.ILogger.WARNING, warning)
        return engine(cuda) if plan in (PLAN, SIMILAR_PLAN) else None

    return Like(REAL_RUNTIME, deserialize_cuda_engine=deserialize)


REAL_RUNTIME = trt.Runtime
SPECIALIZATION = trt.DynamicShapesKernelSpecializationStrategy


def engine(cuda):
    layer = {"Name": "__myl_Fc", "LayerType": "gemm", "Metadata": "[ONNX Layer: head/MatMul_3]"}
    layers = json.dumps({"Layers": [layer | {"Inputs": [{"Format/Datatype": "Half"}]}]})
    modes = {"x": trt.TensorIOMode.INPUT, "logits": trt.TensorIOMode.OUTPUT}
    return Like(
        trt.ICudaEngine,
        num_io_tensors=2,
        get_tensor_name=list(modes).__getitem__,
        get_tensor_mode=modes.get,
        get_tensor_dtype=lambda name: trt.float32,
        get_tensor_profile_shape=lambda name, index: [trt.Dims([n, 3, 8, 8]) for n in (1, 1, 16)],
        create_runtime_config=runtime_config,
        create_execution_context=lambda config: context(cuda, config),
        create_engine_inspector=lambda: Like(
            trt.EngineInspector, get_engine_information=lambda kind: layers
        ),
    )


def runtime_config():
    """Its cache holds the batch sizes that have kernels, one in each byte."""
    batches = bytearray()
    cache = Like(trt.IRuntimeCache, serialize=lambda: batches, deserialize=batches.extend)
    made = Like(
        trt.IRuntimeConfig,
        dynamic_shapes_kernel_specialization_strategy=SPECIALIZATION.LAZY,
        create_runtime_cache=lambda: cache,
        set_runtime_cache=lambda own: setattr(made, "get_runtime_cache", lambda: own),
    )
    return made


def context(cuda, config):
    state = SimpleNamespace(shapes={}, addresses={}, ran=False)

    def set_input_shape(name, shape):
        if shape[0] <= 16:
            state.shapes, state.ran = {name: tuple(shape), "logits": (shape[0], 3)}, False
        return shape[0] <= 16

    def view(name):
        return np.frombuffer(cuda.memory[state.addresses[name]], "f").reshape(state.shapes[name])

    def execute(stream):
        assert type(stream) is int and stream, "the default stream cannot be captured"
        assert state.ran or not cuda.capturing, "new shapes must run once before a capture"
        state.ran, x, logits = True, view("x"), view("logits")
        is_eager = config.dynamic_shapes_kernel_specialization_strategy == SPECIALIZATION.EAGER
        assert is_eager or not cuda.capturing, "this would capture the fallback kernels"
        if len(x) not in (cached := config.get_runtime_cache().serialize()):
            cached.append(len(x))
            cuda.compiled.append(x.shape)
        cuda.queue.append(lambda: np.copyto(logits, colour_scores(x)))
        if made.profiler:
            made.profiler.report_layer_time("__myl_Fc", 0.25)
        return True

    made = Like(
        trt.IExecutionContext,
        profiler=None,
        set_input_shape=set_input_shape,
        get_tensor_shape=lambda name: trt.Dims(state.shapes[name]),
        set_tensor_address=state.addresses.__setitem__,
        execute_async_v3=execute,
    )
    return made
