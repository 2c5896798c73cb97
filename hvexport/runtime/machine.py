"""The hardware and software of the machine on which a measurement was taken."""

import math
import os
import platform
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_INSTRUCTION_SETS = (
    "avx2 avx_vnni avx512f avx512_vnni avx512_bf16 avx512_fp16 amx_int8 amx_bf16 amx_fp16 "
    "asimd asimdhp asimddp i8mm bf16 sve sve2 sme"
)
_PACKAGES = "numpy onnxruntime onnxruntime-gpu openvino tensorrt tensorrt-rtx"


@dataclass(frozen=True)
class Machine:
    """Holds no host or user name, because bundles and reports get shared."""

    cpu: str
    cores: int
    system: str
    instruction_sets: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    board: str = ""

    def same_as(self, other: "Machine") -> bool:
        """Whether the same kernels would run on both."""
        return replace(self, versions={}) == replace(other, versions={}) and all(
            self.versions.get(name, version) == version
            for name, version in other.versions.items()
            if name not in ("python", "numpy")
        )

    def same_cpu(self, other: "Machine") -> bool:
        """Whether both have one kind of CPU. On ARM, only the board may tell two kinds apart."""
        return replace(self, cores=other.cores, versions=other.versions) == other

    def __str__(self) -> str:
        return f"{self.board or self.cpu}, {self.cores} core{'s' * (self.cores != 1)}"


@dataclass(frozen=True)
class Thermals:
    """A field is None if the system does not report it."""

    celsius: float | None
    throttle_events: int | None


def this_machine() -> Machine:
    cpu = _fields("/proc/cpuinfo")
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    versions = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Machine(
        cpu=cpu.get("model name") or platform.processor() or platform.machine(),
        cores=usable_cores(),
        system=f"{platform.system()} {platform.machine()}",
        instruction_sets=[name for name in _INSTRUCTION_SETS.split() if name in flags],
        versions=versions,
        board=_read("/proc/device-tree/model").strip("\0"),
    )


def is_installed(module: str) -> bool:
    """Ignores namespace packages, since Python would take a bundle's `openvino/` folder for one."""
    spec = find_spec(module)
    return spec is not None and spec.origin is not None


def usable_cores() -> int:
    """Physical cores within this process's affinity and its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores


def thermals(root: Path = Path("/sys")) -> Thermals:
    zones = _numbers(root, "class/thermal/thermal_zone*/temp")
    events = _numbers(root, "devices/system/cpu/cpu*/thermal_throttle/*_throttle_count")
    return Thermals(max(zones) / 1000 if zones else None, sum(events) if events else None)


def peak_memory_mb() -> float | None:
    """This process's peak resident memory, which unlike `getrusage` leaves out its parent's."""
    peak = _fields("/proc/self/status").get("VmHWM")
    return int(peak.split()[0]) * 1024 / 1e6 if peak else None


def _read(path: str | Path) -> str:
    try:
        with Path(path).open("rb", buffering=0) as file:
            return (file.read() or b"").decode(errors="replace").strip()
    except OSError:
        return ""


def _fields(path: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in _read(path).splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _numbers(root: Path, pattern: str) -> list[int]:
    return [int(text) for text in map(_read, root.glob(pattern)) if text.isdigit()]
