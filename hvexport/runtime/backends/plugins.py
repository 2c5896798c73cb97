"""Plugins: fused kernels that ONNX Runtime or OpenVINO loads as operators of its own.

A plugin candidate has the runtime's usual files, and some of these roles:

| Role | File |
|---|---|
| `plugin ARCHITECTURE` | A library for ONNX Runtime's `register_custom_ops_library` |
| `extension ARCHITECTURE VERSION` | A library for `add_extension`, in that version of OpenVINO |
| `kernels ARCHITECTURE`, `extension source` | What a device rebuilds that library from |
"""

from collections.abc import Sequence

from hvexport.runtime.backends.native.backend import NativeBackend, require_instruction_set
from hvexport.runtime.backends.native.files import this_architecture
from hvexport.runtime.errors import InputError

PLUGIN, EXTENSION, KERNELS = "plugin", "extension", "kernels"
EXTENSION_SOURCE = f"{EXTENSION} source"
SUFFIX = "-plugin"
"""Follows the precision in the name of a plugin candidate."""


def has_plugin(roles: Sequence[str]) -> bool:
    return any(role.partition(" ")[0] in (PLUGIN, EXTENSION, KERNELS) for role in roles)


def position_for_this_cpu(kind: str, roles: Sequence[str]) -> int:
    """Where `roles` has the file of that kind that runs here. Raises `InputError` if none does."""
    NativeBackend().require()
    architecture = this_architecture()
    if (role := f"{kind} {architecture}") not in roles:
        raise InputError(
            f"the plugin was not compiled for {architecture}: build with --cpu {architecture}"
        )
    require_instruction_set()
    return roles.index(role)


def deployed_files(roles: Sequence[str]) -> list[int]:
    """The positions of the runtime's own files, and of one library if there are any."""
    kinds = [role.partition(" ")[0] for role in roles]
    libraries = [n for n, kind in enumerate(kinds) if kind in (PLUGIN, EXTENSION)]
    return [n for n, role in enumerate(roles) if not has_plugin([role])] + libraries[:1]
