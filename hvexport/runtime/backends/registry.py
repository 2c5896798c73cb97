"""The back ends, by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvexport.runtime.backends.base import MODEL, Backend, ModelFile, SessionOptions
from hvexport.runtime.backends.native.backend import NativeBackend
from hvexport.runtime.backends.onnxruntime.backend import OnnxRuntimeBackend
from hvexport.runtime.backends.openvino.backend import OpenVinoBackend
from hvexport.runtime.backends.tensorrt.backend import TensorRtBackend
from hvexport.runtime.contention import untimed_threads
from hvexport.runtime.errors import InputError

if TYPE_CHECKING:
    from hvexport.runtime.backends.session import Session

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (OnnxRuntimeBackend(), OpenVinoBackend(), TensorRtBackend(), NativeBackend())
}
REFERENCE_RUNTIME = OnnxRuntimeBackend.name
"""The runtime whose outputs are the reference for a graph when there is no PyTorch model."""
MAX_THREADS = 1024


def find_backend(target: str) -> Backend:
    if target not in BACKENDS:
        raise InputError(f"unknown target {target!r}: choose from {', '.join(BACKENDS)}")
    return BACKENDS[target]


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")


def open_session(
    target: str,
    model: Path | bytes | Sequence[ModelFile],
    *,
    threads: int | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
    profile: bool = False,
    timed: bool = True,
) -> "Session":
    """Compiles a model, or a candidate's files, on `target`. See `SessionOptions` for the rest."""
    check_threads(threads)
    backend = find_backend(target)
    backend.require()
    files = [ModelFile(MODEL, model)] if isinstance(model, Path | bytes) else model
    threads = threads if timed else untimed_threads(threads)
    return backend.open(files, SessionOptions(threads, settings or {}, device, profile, timed))
