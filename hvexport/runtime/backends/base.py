"""The Backend interface: what a device needs to know about one runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hvexport.runtime.errors import InputError
from hvexport.runtime.machine import is_installed

if TYPE_CHECKING:  # `--help` lists the back ends, and must not wait for NumPy
    from hvexport.runtime.backends.session import Session

MODEL, WEIGHTS, ENGINE = "model", "weights", "engine"
"""The roles of a candidate's files. A back end may have roles of its own."""


class ModelFile(NamedTuple):
    role: str
    content: Path | bytes


def paths_of(files: Sequence[ModelFile]) -> Callable[[int], Path]:
    """A function from a position in `files` to that file, which must be on disk."""
    return lambda position: Path(str(files[position].content))


def with_role(files: Sequence[ModelFile], role: str) -> list[Path | bytes]:
    return [file.content for file in files if file.role == role]


@dataclass(frozen=True)
class SessionOptions:
    threads: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The runtime's own options, as its session class describes them."""
    device: str | None = None
    """An OpenVINO device, an ONNX Runtime provider or a CUDA device's number."""
    profile: bool = False
    """Allows `Session.profile`, and slows every run."""
    timed: bool = True
    """False stops idle threads from spinning, at some cost in latency."""


@dataclass
class BackendStatus:
    """One row of `doctor`. `devices` gives the precisions that each device has kernels for."""

    target: str
    version: str | None = None
    builds: bool = False
    devices: dict[str, list[str]] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)


class Backend(ABC):
    name: str
    runs_on_cpu: bool = True
    """If so, its latency depends on the thread count, and the build machine can always run it."""
    reads_onnx: bool = True
    """Whether it can run a bundle's `model.onnx`."""
    runs_bundled_code: bool = False
    """Whether all its candidates are machine code, which runs only if the bundle is trusted."""
    device_option: str | None = None
    """The option of `bench` and `verify` that names its device."""

    def require(self) -> None:
        """Raises an `InputError` that says what this machine lacks, if anything."""
        if not is_installed(self.name):
            raise InputError(f"{self.name} is not installed: pip install {self.name}")
        try:
            import_module(self.name)
        except ImportError as error:
            raise InputError(f"{self.name} does not load ({error}): reinstall it") from error

    def require_files(self, roles: Sequence[str], locate: Callable[[int], Path]) -> None:
        """Raises an `InputError` if a candidate's files were not built for this machine.

        `locate` takes a file's position in `roles`, and checks its hash.
        """
        return

    def rebuild(self, roles: Sequence[str], locate: Callable[[int], Path]) -> None:
        """Compiles what a trusted candidate lacks on this machine, or raises an `InputError`."""
        return

    @abstractmethod
    def open(self, files: Sequence[ModelFile], options: SessionOptions) -> "Session":
        """Called after `require`."""

    @abstractmethod
    def diagnose(self, status: BackendStatus) -> None:
        """Fills in as much of `status` as it can, and raises `HvexportError` if it has to stop."""

    def deployed(self, roles: Sequence[str]) -> list[int]:
        """The positions of the files that an application ships, given each file's role."""
        return list(range(len(roles)))

    def build_status(self, roles: Sequence[str]) -> str | None:
        """The build status to show for a candidate that could not be run."""
        return None
