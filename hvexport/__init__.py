"""Export hybrid vision models from PyTorch to fast, verified artifacts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hvexport.runtime.errors import CheckFailed, HvexportError, InputError

__version__ = "0.1.0"

# Resolved on first use, so that a device or `--help` never pays for importing torch.
_HOMES: dict[str, str] = {
    "load": "runtime.model",
    "verify": "runtime.verify",
    "bench": "runtime.selection",
    "predict": "runtime.predict",
    "doctor": "runtime.doctor",
    "write_report": "report.write",
    "create_model": "zoo.create",
    "export_onnx": "jobs.export",
    "build": "jobs.build",
    "check": "jobs.check",
}

if TYPE_CHECKING:
    from hvexport.jobs.build import build
    from hvexport.jobs.check import check
    from hvexport.jobs.export import export_onnx
    from hvexport.report.write import write_report
    from hvexport.runtime.doctor import doctor
    from hvexport.runtime.model import load
    from hvexport.runtime.predict import predict
    from hvexport.runtime.selection import bench
    from hvexport.runtime.verify import verify
    from hvexport.zoo.create import create_model

__all__ = [
    "CheckFailed",
    "HvexportError",
    "InputError",
    "bench",
    "build",
    "check",
    "create_model",
    "doctor",
    "export_onnx",
    "load",
    "predict",
    "verify",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hvexport' has no attribute {name!r}")
    return getattr(import_module(f"hvexport.{_HOMES[name]}"), name)
