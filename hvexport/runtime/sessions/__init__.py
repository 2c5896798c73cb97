"""One interface for running a model file on each target."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from hvexport.runtime.errors import InputError
from hvexport.runtime.sessions.base import Array, Kernel, Session, SessionError

TARGETS = ("onnxruntime", "openvino", "tensorrt")
MAX_THREADS = 1024

__all__ = ["TARGETS", "Array", "Kernel", "Session", "SessionError", "open_session"]


def check_target(target: str) -> None:
    if target not in TARGETS:
        raise InputError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}")


def open_session(
    target: str,
    model: Path | bytes,
    *,
    threads: int | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
    profile: bool = False,
) -> Session:
    """Compile `model` on `target`.

    `settings` are that runtime's own options, as each session class describes. `device` is an
    OpenVINO device, an ONNX Runtime provider or a CUDA device's number. `profile` allows
    `Session.profile`, and slows every run.
    """
    check_target(target)
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    try:
        module = import_module(f"{__name__}.{target}")
    except ImportError as error:
        raise InputError(f"{target} is not usable here ({error}): pip install {target}") from error
    session: Session = module.SESSION(model, threads, dict(settings or {}), device, profile)
    return session
