"""Loading shared libraries from memory, since `dlopen` returns the old code for a rebuilt file."""

import ctypes
import os
from functools import cache

from hvexport.runtime.backends.native.files import this_architecture

_SYS_MEMFD_CREATE = {"x86-64": 319, "aarch64": 279}
_MFD_CLOEXEC = 1


@cache
def memory_file(content: bytes) -> str:
    """A path to this content. Its descriptor stays open, so no other content gets the same path.

    `os.memfd_create` is missing from a Python built for an old glibc, such as conda's.
    """
    number = ctypes.c_long(_SYS_MEMFD_CREATE[this_architecture()])
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    descriptor: int = syscall(number, b"hvexport", ctypes.c_long(_MFD_CLOEXEC))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return f"/proc/self/fd/{descriptor}"
