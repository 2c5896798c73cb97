"""ONNX Runtime, which is imported only when it is used."""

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


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    device_option = "provider"

    def open(self, files: Sequence[ModelFile], options: SessionOptions) -> "Session":
        from hvexport.runtime.backends.onnxruntime.session import OnnxRuntimeSession

        return OnnxRuntimeSession(with_role(files, MODEL)[0], options)

    def diagnose(self, status: BackendStatus) -> None:
        self.require()
        from hvexport.runtime.backends.onnxruntime import session

        status.version, status.builds = session.VERSION, True
        status.devices = {name: ["fp32", "int8"] for name in session.devices()}
        if len(status.devices) == 1:
            status.advice.append("for --provider CUDA, install onnxruntime-gpu instead")
