"""What works on this machine, found by asking each runtime."""

from dataclasses import dataclass, field
from importlib import metadata

from hvexport.runtime.cuda import gpu_name
from hvexport.runtime.errors import HvexportError
from hvexport.runtime.machine import Machine, this_machine
from hvexport.runtime.sessions import check_runs_here, list_devices
from hvexport.runtime.tensorrt_build import is_rtx, tensorrt, tensorrt_version
from hvexport.runtime.text import aligned

_FAST_INT8 = {"avx_vnni", "avx512_vnni", "amx_int8", "asimddp"}


@dataclass
class Backend:
    """`devices` maps each device that runs models to the precisions that it has kernels for."""

    target: str
    version: str | None = None
    builds: bool = False
    devices: dict[str, list[str]] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Diagnosis:
    machine: Machine
    backends: list[Backend]
    exporter: dict[str, str | None]
    advice: list[str]

    def __str__(self) -> str:
        machine = self.machine
        rows = [["target", "version", "builds", "runs on"]]
        for backend in self.backends:
            devices = "; ".join(
                f"{name} ({' '.join(has)})" for name, has in backend.devices.items()
            )
            builds = "yes" if backend.builds else "no"
            rows.append([backend.target, backend.version or "-", builds, devices or "nothing"])
        installed = [f"{name} {version}" for name, version in self.exporter.items() if version]
        lines = [
            f"{machine}, {machine.system}, Python {machine.versions['python']}",
            f"instruction sets: {' '.join(machine.instruction_sets) or 'not shown'}",
            f"exporter: {', '.join(installed) or 'not installed'}",
            "",
            aligned(rows),
            "",
        ]
        lines += [f"{b.target}: {advice}" for b in self.backends for advice in b.advice]
        return "\n".join(lines + self.advice).rstrip()


def doctor() -> Diagnosis:
    machine, backends = this_machine(), []
    examiners = {"onnxruntime": _onnxruntime, "openvino": _openvino, "tensorrt": _tensorrt}
    for target, examine in examiners.items():
        backends.append(Backend(target))
        try:
            examine(backends[-1])
        except HvexportError as error:
            backends[-1].advice.append(str(error))
    # By metadata alone: importing torch would take seconds.
    exporter = {
        name: next((found.version for found in metadata.distributions(name=name)), None)
        for name in ("torch", "timm", "onnx", "onnxscript", "onnxsim")
    }
    advice = [f"exporting needs {n}: pip install {n}" for n, found in exporter.items() if not found]
    if machine.instruction_sets and not _FAST_INT8.intersection(machine.instruction_sets):
        advice.append("this CPU has no 8-bit dot product, so INT8 will gain little on it")
    return Diagnosis(machine, backends, exporter, advice)


def _onnxruntime(backend: Backend) -> None:
    providers = list_devices(backend.target)
    import onnxruntime

    backend.version, backend.builds = onnxruntime.__version__, True
    backend.devices = {name: ["fp32", "int8"] for name in providers}
    if len(providers) == 1:
        backend.advice.append("for --provider CUDA, install onnxruntime-gpu in its place")


def _openvino(backend: Backend) -> None:
    devices = list_devices(backend.target)
    from hvexport.runtime.sessions import openvino

    backend.version, backend.builds = openvino.VERSION, True
    backend.devices = {name: openvino.precisions(name) for name in devices}
    if devices == ["CPU"]:
        backend.advice.append("--device GPU or NPU needs Intel hardware and its compute driver")


def _tensorrt(backend: Backend) -> None:
    backend.version, backend.builds = tensorrt_version(), is_rtx(tensorrt())
    check_runs_here(backend.target)
    backend.builds = True
    backend.devices = {
        f"{index}: {gpu_name(int(index))}": ["fp32", "fp16", "int8"]
        for index in list_devices(backend.target)
    }
