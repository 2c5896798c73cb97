"""The few CUDA runtime calls needed to run an engine, through NVIDIA's bindings."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.backends.tensorrt.install import bindings_hint
from hvexport.runtime.tensor_spec import Array


def cudart() -> Any:
    return import_module("cuda.bindings.runtime")


def call(function: str, *arguments: Any) -> Any:
    """Calls a CUDA runtime function and returns its result. Raises if the status is an error."""
    status, *results = getattr(cudart(), function)(*arguments)
    if int(status):
        raise SessionError(f"{function} failed with {status.name}")
    return results[0] if results else None


def gpu_problem() -> str | None:
    """Why no engine can run here and how to fix it, or None if one can."""
    try:
        status, count = cudart().cudaGetDeviceCount()
    except ImportError:
        return f"NVIDIA's CUDA bindings are missing ({bindings_hint()})"
    except RuntimeError as error:  # the bindings load CUDA's libraries on the first call
        return f"CUDA does not load ({error})"
    if status.name == "cudaErrorInsufficientDriver":
        return f"no NVIDIA driver, or one older than cuda-bindings ({bindings_hint()})"
    return f"no NVIDIA GPU ({status.name})" if int(status) or not count else None


def gpu_name(index: int) -> str:
    return str(call("cudaGetDeviceProperties", index).name.rstrip(b"\0").decode())


def owned(owner: object, handle: Any, destroy: str) -> Any:
    """Returns `handle`, and calls the CUDA function `destroy` on it when `owner` is collected."""
    weakref.finalize(owner, getattr(cudart(), destroy), handle).atexit = False
    return handle


def create_stream(owner: object) -> Any:
    """Non-blocking, or capturing it would fail other threads' work on the default stream."""
    stream = call("cudaStreamCreateWithFlags", cudart().cudaStreamNonBlocking)
    return owned(owner, stream, "cudaStreamDestroy")


class Buffer:
    """A tensor on the GPU, and page-locked memory for it on the host."""

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        count = math.prod(shape)
        self._size = max(count * np.dtype(dtype).itemsize, 1)
        self.address = int(owned(self, call("cudaMalloc", self._size), "cudaFree"))
        self._pinned = int(owned(self, call("cudaMallocHost", self._size), "cudaFreeHost"))
        memory = (ctypes.c_byte * self._size).from_address(self._pinned)
        self.host: Array = np.frombuffer(memoryview(memory), dtype, count).reshape(shape)

    def upload(self, stream: Any) -> None:
        kind = cudart().cudaMemcpyKind.cudaMemcpyHostToDevice
        call("cudaMemcpyAsync", self.address, self._pinned, self._size, kind, stream)

    def download(self, stream: Any) -> None:
        kind = cudart().cudaMemcpyKind.cudaMemcpyDeviceToHost
        call("cudaMemcpyAsync", self._pinned, self.address, self._size, kind, stream)
