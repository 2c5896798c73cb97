"""Loading a model's shared library, and declaring its C functions."""

import ctypes
import os
from ctypes import c_char_p, c_int, c_long, c_void_p
from functools import cache
from pathlib import Path

from hvexport.runtime.backends.native.files import UNSUPPORTED_CPU, this_architecture
from hvexport.runtime.errors import InputError

_SIGNATURES = {
    "hvexport_create": (c_int, [c_char_p, c_int, c_void_p]),
    "hvexport_run": (c_int, [c_void_p, c_void_p, c_void_p, c_int]),
    "hvexport_profile": (c_int, [c_void_p, c_void_p, c_void_p, c_int, c_void_p, c_int]),
    "hvexport_destroy": (None, [c_void_p]),
    "hvexport_instruction_set": (c_char_p, []),
    "hvexport_message": (c_char_p, [c_int]),
}
_SYS_MEMFD_CREATE = {"x86-64": 319, "aarch64": 279}
_MFD_CLOEXEC = 1


def load_library(file: Path | bytes) -> ctypes.CDLL:
    """Raises `InputError` if the library cannot run on this machine."""
    library = _load(file if isinstance(file, bytes) else file.read_bytes())
    if library.hvexport_instruction_set() is None:
        raise InputError(UNSUPPORTED_CPU)
    return library


@cache
def _load(content: bytes) -> ctypes.CDLL:
    """Loads from memory, since `dlopen` would return the old code for a file that was rebuilt.

    The descriptor stays open, so that no other library gets the same path.
    """
    try:
        descriptor = _memory_file()
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(content)
        library = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        raise InputError(f"the native library does not load here: {error}") from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _memory_file() -> int:
    """`os.memfd_create` is missing from a Python built for an old glibc, such as conda's."""
    number = c_long(_SYS_MEMFD_CREATE[this_architecture()])
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    descriptor: int = syscall(number, b"hvexport", c_long(_MFD_CLOEXEC))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
