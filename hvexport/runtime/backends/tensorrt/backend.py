"""TensorRT and TensorRT-RTX, which are imported only when they are used."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hvexport.runtime.backends.base import (
    ENGINE,
    MODEL,
    Backend,
    BackendStatus,
    ModelFile,
    SessionOptions,
    with_role,
)
from hvexport.runtime.progress import log

if TYPE_CHECKING:
    from hvexport.runtime.backends.session import Session


class TensorRtBackend(Backend):
    name = "tensorrt"
    runs_on_cpu = False

    def require(self) -> None:
        from hvexport.runtime.backends.tensorrt.session import devices

        devices()

    def open(self, files: Sequence[ModelFile], options: SessionOptions) -> "Session":
        """The newest engine that fits this GPU, or else one built from the ONNX file."""
        from hvexport.runtime.backends.tensorrt.session import EngineMismatch, TensorRtSession

        models = with_role(files, MODEL)
        for engine in reversed(with_role(files, ENGINE)):
            try:
                return TensorRtSession(engine, options, is_engine=True)
            except EngineMismatch as error:
                if not models:
                    raise
                name = getattr(engine, "name", self.name)
                log.warning("%s: %s; run `bench --select` to save an engine that does", name, error)
        return TensorRtSession(models[0], options, is_engine=False)

    def diagnose(self, status: BackendStatus) -> None:
        from hvexport.runtime.backends.tensorrt import cuda, engine, session

        status.version, status.builds = engine.tensorrt_version(), engine.is_rtx(engine.tensorrt())
        status.devices = {
            f"{index}: {cuda.gpu_name(int(index))}": ["fp32", "fp16", "int8"]
            for index in session.devices()
        }
        status.builds = True

    def deployed(self, roles: Sequence[str]) -> list[int]:
        engines = [index for index, role in enumerate(roles) if role == ENGINE]
        return engines[-1:] or super().deployed(roles)

    def build_status(self, roles: Sequence[str]) -> str:
        return "built, not run" if ENGINE in roles else "ONNX written, not built"
