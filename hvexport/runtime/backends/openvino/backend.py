"""OpenVINO, which is imported only when it is used."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hvexport.runtime.backends.base import (
    MODEL,
    Backend,
    BackendStatus,
    ModelFile,
    SessionOptions,
    with_role,
)

if TYPE_CHECKING:
    from hvexport.runtime.backends.session import Session


class OpenVinoBackend(Backend):
    name = "openvino"
    device_option = "device"

    def open(self, files: Sequence[ModelFile], options: SessionOptions) -> "Session":
        from hvexport.runtime.backends.openvino.session import OpenVinoSession

        return OpenVinoSession(with_role(files, MODEL)[0], options)

    def diagnose(self, status: BackendStatus) -> None:
        self.require()
        from hvexport.runtime.backends.openvino import session

        status.version, status.builds = session.VERSION, True
        status.devices = {name: session.precisions(name) for name in session.devices()}
        if list(status.devices) == ["CPU"]:
            status.advice.append("--device GPU or NPU needs Intel hardware and its compute driver")
