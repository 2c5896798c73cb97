"""Export hybrid vision models from PyTorch to fast, verified artifacts."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hvexport.runtime.errors import CheckFailed, HvexportError, InputError

__version__ = "0.1.0"

# Resolved on first use, so that a device or `--help` never pays for importing torch.
_HOMES: dict[str, str] = {
    "load": "runtime.bundle.model",
    "verify": "data.commands",
    "bench": "runtime.bench.selection",
    "predict": "data.commands",
    "doctor": "runtime.doctor",
    "write_report": "report.write",
    "package": "package.api",
    "create_model": "sources.reference",
    "export_onnx": "export.api",
    "build": "build.pipeline",
    "check": "regression.api",
}

if TYPE_CHECKING:
    from hvexport.build.pipeline import build
    from hvexport.data.commands import predict, verify
    from hvexport.export.api import export_onnx
    from hvexport.package.api import package
    from hvexport.regression.api import check
    from hvexport.report.write import write_report
    from hvexport.runtime.bench.selection import bench
    from hvexport.runtime.bundle.model import load
    from hvexport.runtime.doctor import doctor
    from hvexport.sources.reference import create_model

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
    "package",
    "predict",
    "verify",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hvexport' has no attribute {name!r}")
    return getattr(import_module(f"hvexport.{_HOMES[name]}"), name)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the package `hvexport.build` would otherwise hide the function of that name.
        if name not in _HOMES or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


sys.modules[__name__].__class__ = _Package
