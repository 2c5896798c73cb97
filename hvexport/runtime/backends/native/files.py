"""The files of a compiled model, and what can be read from them without running any code."""

import json
import platform
import struct
from pathlib import Path
from typing import Any

from hvexport.runtime.errors import InputError

ARCHITECTURES = ("x86-64", "aarch64")
HEADER = "header"
UNSUPPORTED_CPU = "native has no kernels for this CPU: it needs AVX2 or NEON"

WEIGHTS_MAGIC, WEIGHTS_VERSION = b"HVEXPORT", 1
WEIGHTS_HEADER = struct.Struct("<8sII")
"""The magic bytes, the version, and the length of the JSON description that follows."""


def this_architecture() -> str:
    return platform.machine().replace("_", "-") if struct.calcsize("P") == 8 else "32-bit"


def library_role(architecture: str) -> str:
    return f"library {architecture}"


def read_description(weights: Path) -> dict[str, Any]:
    """The model's inputs, outputs and operators."""
    with weights.open("rb") as file:
        magic, version, length = WEIGHTS_HEADER.unpack(file.read(WEIGHTS_HEADER.size))
        if (magic, version) != (WEIGHTS_MAGIC, WEIGHTS_VERSION):
            raise InputError(f"{weights} is of a newer format: upgrade hvexport")
        description: dict[str, Any] = json.loads(file.read(length))
    return description
