"""Export hybrid vision models from PyTorch to fast, verified artifacts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hvexport.runtime.errors import CheckFailed, HvexportError, InputError

__version__ = "0.1.0"

# Resolved on first use, so that a device or `--help` never pays for importing torch.
_HOMES: dict[str, str] = {
    "create_model": "zoo.create",
    "export_onnx": "jobs.export",
}

if TYPE_CHECKING:
    from hvexport.jobs.export import export_onnx
    from hvexport.zoo.create import create_model

__all__ = ["CheckFailed", "HvexportError", "InputError", "create_model", "export_onnx"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hvexport' has no attribute {name!r}")
    return getattr(import_module(f"hvexport.{_HOMES[name]}"), name)
