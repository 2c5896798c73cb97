"""OpenVINO, which is imported only when it is used."""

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
from hvexport.runtime.backends.plugins import deployed_files, has_plugin

if TYPE_CHECKING:
    from hvexport.runtime.backends.session import Session


class OpenVinoBackend(Backend):
    name = "openvino"
    device_option = "device"

    def require_files(self, roles: Sequence[str], locate: Callable[[int], Path]) -> None:
        _extension(roles, locate)

    def rebuild(self, roles: Sequence[str], locate: Callable[[int], Path]) -> None:
        if has_plugin(roles):
            from hvexport.runtime.backends.openvino.extension import rebuild_extension

            rebuild_extension(roles, locate)

    def deployed(self, roles: Sequence[str]) -> list[int]:
        return deployed_files(roles)

    def open(self, files: Sequence[ModelFile], options: SessionOptions) -> "Session":
        from hvexport.runtime.backends.openvino.session import OpenVinoSession

        extension = _extension([file.role for file in files], paths_of(files))
        return OpenVinoSession(with_role(files, MODEL)[0], options, extension)

    def diagnose(self, status: BackendStatus) -> None:
        self.require()
        from hvexport.runtime.backends.openvino import session

        status.version, status.builds = session.VERSION, True
        status.devices = {name: session.precisions(name) for name in session.devices()}
        if list(status.devices) == ["CPU"]:
            status.advice.append("--device GPU or NPU needs Intel hardware and its compute driver")


def _extension(roles: Sequence[str], locate: Callable[[int], Path]) -> Path | None:
    if not has_plugin(roles):
        return None
    from hvexport.runtime.backends.openvino.extension import find_extension

    return find_extension(roles, locate)
