"""What works on this machine, found by asking each runtime."""

from dataclasses import dataclass
from importlib import metadata

from hvexport.runtime.backends.base import BackendStatus
from hvexport.runtime.backends.registry import BACKENDS
from hvexport.runtime.errors import HvexportError
from hvexport.runtime.machine import Machine, this_machine
from hvexport.runtime.text import Part, Printable, TextTable

_FAST_INT8 = {"avx_vnni", "avx512_vnni", "amx_int8", "asimddp"}


@dataclass(frozen=True)
class Diagnosis(Printable):
    machine: Machine
    backends: list[BackendStatus]
    exporter: dict[str, str | None]
    advice: list[str]

    def parts(self) -> list[Part]:
        machine = self.machine
        rows = [["target", "version", "builds", "runs on"]]
        for backend in self.backends:
            devices = "; ".join(
                f"{name} ({' '.join(has)})" for name, has in backend.devices.items()
            )
            builds = "yes" if backend.builds else "no"
            rows.append([backend.target, backend.version or "-", builds, devices or "nothing"])
        installed = [f"{name} {version}" for name, version in self.exporter.items() if version]
        lines: list[Part] = [
            f"{machine}, {machine.system}, Python {machine.versions['python']}",
            f"instruction sets: {' '.join(machine.instruction_sets) or 'not shown'}",
            f"exporter: {', '.join(installed) or 'not installed'}",
            "",
            TextTable(rows[0], rows[1:], [False] * 4),
            "",
        ]
        lines += [f"{b.target}: {advice}" for b in self.backends for advice in b.advice]
        return [*lines, *self.advice]


def doctor() -> Diagnosis:
    machine, backends = this_machine(), []
    for backend in BACKENDS.values():
        backends.append(BackendStatus(backend.name))
        try:
            backend.diagnose(backends[-1])
        except HvexportError as error:
            backends[-1].advice.append(str(error))
    # Reads only package metadata, since importing torch would take seconds.
    exporter = {
        name: next((found.version for found in metadata.distributions(name=name)), None)
        for name in ("torch", "timm", "onnx", "onnxscript", "onnxsim")
    }
    advice = [f"exporting needs {n}: pip install {n}" for n, found in exporter.items() if not found]
    if machine.instruction_sets and not _FAST_INT8.intersection(machine.instruction_sets):
        advice.append("this CPU has no 8-bit dot product, so INT8 will gain little on it")
    return Diagnosis(machine, backends, exporter, advice)
