"""The back end for compiled models, which needs nothing installed."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hvexport import __version__
from hvexport.runtime.backends.base import (
    WEIGHTS,
    Backend,
    BackendStatus,
    ModelFile,
    SessionOptions,
    with_role,
)
from hvexport.runtime.backends.native.files import (
    ARCHITECTURES,
    UNSUPPORTED_CPU,
    library_role,
    this_architecture,
)
from hvexport.runtime.errors import InputError
from hvexport.runtime.machine import this_machine

if TYPE_CHECKING:
    from hvexport.runtime.backends.session import Session

# In the order of `kernels.emit.instruction_sets`, each with its flag in /proc/cpuinfo.
_FLAGS = {
    "avx512_vnni": "avx512_vnni",
    "avx_vnni": "avx_vnni",
    "avx512": "avx512f",
    "avx2": "avx2",
    "neon_dot": "asimddp",
    "neon": "asimd",
}


def require_instruction_set() -> str:
    """The fastest one that the system reports. A library asks the CPU itself when it loads."""
    flags = this_machine().instruction_sets
    only = os.environ.get("HVEXPORT_INSTRUCTION_SET")
    for name, flag in _FLAGS.items():
        if flag in flags and name == (only or name):
            return name
    raise InputError(UNSUPPORTED_CPU)


class NativeBackend(Backend):
    name = "native"
    reads_onnx = False
    runs_bundled_code = True

    def require(self) -> None:
        if sys.platform != "linux" or this_architecture() not in ARCHITECTURES:
            raise InputError("native runs only on Linux, on x86-64 or aarch64")

    def require_files(self, roles: Sequence[str], locate: Callable[[int], Path]) -> None:
        from hvexport.runtime.backends.native.library import load_library

        load_library(locate(_library_position(roles)))

    def open(self, files: Sequence[ModelFile], options: SessionOptions) -> "Session":
        from hvexport.runtime.backends.native.library import load_library
        from hvexport.runtime.backends.native.session import NativeSession

        if options.device not in (None, "CPU"):
            raise InputError(f"native has no device {options.device!r}: it runs on the CPU")
        library = load_library(files[_library_position([file.role for file in files])].content)
        (weights,) = with_role(files, WEIGHTS)
        assert isinstance(weights, Path)
        return NativeSession(library, weights, options.threads)

    def diagnose(self, status: BackendStatus) -> None:
        self.require()
        status.version = __version__
        status.devices = {f"CPU {require_instruction_set()}": ["fp32", "int8"]}
        status.builds = all(map(find_spec, ("llvmlite", "ziglang")))

    def deployed(self, roles: Sequence[str]) -> list[int]:
        """One library, and the weights."""
        return [0, roles.index(WEIGHTS)]


def _library_position(roles: Sequence[str]) -> int:
    architecture = this_architecture()
    if library_role(architecture) not in roles:
        raise InputError(
            f"native was not compiled for {architecture}: build with --cpu {architecture}"
        )
    return roles.index(library_role(architecture))
