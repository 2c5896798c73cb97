"""ONNX Runtime, which is imported only when it is used."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hvexport.runtime.backends.base import (
    MODEL,
    Backend,
    BackendStatus,
    ModelFile,
    SessionOptions,
    paths_of,
    with_role,
)
from hvexport.runtime.backends.plugins import (
    PLUGIN,
    deployed_files,
    has_plugin,
    position_for_this_cpu,
)

if TYPE_CHECKING:
    from hvexport.runtime.backends.session import Session


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    device_option = "provider"

    def require_files(self, roles: Sequence[str], locate: Callable[[int], Path]) -> None:
        _plugin(roles, locate)

    def deployed(self, roles: Sequence[str]) -> list[int]:
        return deployed_files(roles)

    def open(self, files: Sequence[ModelFile], options: SessionOptions) -> "Session":
        from hvexport.runtime.backends.onnxruntime.session import OnnxRuntimeSession

        plugin = _plugin([file.role for file in files], paths_of(files))
        return OnnxRuntimeSession(with_role(files, MODEL)[0], options, plugin)

    def diagnose(self, status: BackendStatus) -> None:
        self.require()
        from hvexport.runtime.backends.onnxruntime import session

        status.version, status.builds = session.VERSION, True
        for name in session.devices():
            if name == session.CPU or session.starts(name):
                status.devices[name] = session.precisions(name)
            else:
                status.advice.append(f"{name} does not start: check its driver and libraries")
        if len(session.devices()) == 1:
            status.advice.append("for --provider CUDA, install onnxruntime-gpu instead")


def _plugin(roles: Sequence[str], locate: Callable[[int], Path]) -> Path | None:
    return locate(position_for_this_cpu(PLUGIN, roles)) if has_plugin(roles) else None
