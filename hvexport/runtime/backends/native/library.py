"""Loading a model's shared library, and declaring its C functions."""

import ctypes
from ctypes import c_char_p, c_int, c_void_p
from functools import cache
from pathlib import Path

from hvexport.runtime.backends.memory_files import memory_file
from hvexport.runtime.backends.native.files import UNSUPPORTED_CPU
from hvexport.runtime.errors import InputError

_SIGNATURES = {
    "hvexport_create": (c_int, [c_char_p, c_int, c_void_p]),
    "hvexport_run": (c_int, [c_void_p, c_void_p, c_void_p, c_int]),
    "hvexport_profile": (c_int, [c_void_p, c_void_p, c_void_p, c_int, c_void_p, c_int]),
    "hvexport_destroy": (None, [c_void_p]),
    "hvexport_instruction_set": (c_char_p, []),
    "hvexport_message": (c_char_p, [c_int]),
}


def load_library(file: Path | bytes) -> ctypes.CDLL:
    """Raises `InputError` if the library cannot run on this machine."""
    library = _load(file if isinstance(file, bytes) else file.read_bytes())
    if library.hvexport_instruction_set() is None:
        raise InputError(UNSUPPORTED_CPU)
    return library


@cache
def _load(content: bytes) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(memory_file(content))
    except OSError as error:
        raise InputError(f"the native library does not load here: {error}") from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
