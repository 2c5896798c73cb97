"""One interface for running a model file on each target."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from hvexport.runtime.contention import untimed_threads
from hvexport.runtime.errors import InputError
from hvexport.runtime.machine import is_installed
from hvexport.runtime.sessions.base import Array, EngineMismatch, Kernel, Session, SessionError

TARGETS = ("onnxruntime", "openvino", "tensorrt")
MAX_THREADS = 1024

__all__ = [
    "TARGETS",
    "Array",
    "EngineMismatch",
    "Kernel",
    "Session",
    "SessionError",
    "open_session",
]


def check_target(target: str) -> None:
    if target not in TARGETS:
        raise InputError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}")


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")


def open_session(
    target: str,
    model: Path | bytes,
    *,
    threads: int | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
    profile: bool = False,
    timed: bool = True,
) -> Session:
    """Compile `model` on `target`.

    `settings` are that runtime's own options, as each session class describes. `device` is an
    OpenVINO device, an ONNX Runtime provider or a CUDA device's number. `profile` allows
    `Session.profile`, and slows every run. A session that is not `timed` gives up some latency
    so that its threads do not spin.
    """
    check_threads(threads)
    session_class = _backend(target).SESSION
    settings = dict(settings or {})
    if not timed:
        threads, settings = untimed_threads(threads), settings | session_class.UNTIMED_SETTINGS
    session: Session = session_class(model, threads, settings, device, profile)
    return session


def check_runs_here(target: str) -> None:
    """Raise an `InputError` that says what `target` lacks on this machine, if anything."""
    backend = _backend(target)
    if target == "tensorrt":  # the others always have the CPU
        backend.devices()


def list_devices(target: str) -> list[str]:
    return list(_backend(target).devices())


def _backend(target: str) -> Any:
    check_target(target)
    if target != "tensorrt" and not is_installed(target):  # that one has two packages
        raise InputError(f"{target} is not installed: pip install {target}")
    try:
        return import_module(f"{__name__}.{target}")
    except ImportError as error:
        raise InputError(f"{target} does not load ({error}): reinstall it") from error
