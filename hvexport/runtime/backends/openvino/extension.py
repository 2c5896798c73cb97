"""Compiling a plugin's extension, and finding the one for the OpenVINO that is installed."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import openvino as ov

from hvexport.runtime.backends.native.files import this_architecture
from hvexport.runtime.backends.openvino.session import VERSION
from hvexport.runtime.backends.plugins import (
    EXTENSION,
    EXTENSION_SOURCE,
    KERNELS,
    position_for_this_cpu,
)
from hvexport.runtime.cache import cache_folder
from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log

Locate = Callable[[int], Path]
_WHEEL = Path(ov.__file__).parent


def extension_role() -> str:
    """The role of an extension that loads on this machine."""
    return f"{EXTENSION} {this_architecture()} {VERSION}"


def require_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise InputError("an OpenVINO extension needs a C++ compiler: install g++, or set CXX")
    if not (_WHEEL / "include").is_dir():
        raise InputError("an OpenVINO extension needs its headers: install openvino with pip")
    return command


def compile_extension(source: Path, kernels: Path, library: Path) -> None:
    libraries = [*_WHEEL.glob("libs/libopenvino.so*"), *_WHEEL.glob("libs/libtbb.so*")]
    command = [
        *require_compiler(),
        *("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-s"),
        *("-DOV_THREAD=OV_THREAD_TBB", "-isystem", str(_WHEEL / "include"), "-Wl,-z,defs"),
        *(str(path.absolute()) for path in (source, kernels, *libraries)),
        *("-o", str(library.absolute())),
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = " ".join(done.stderr.split())[-400:]
        raise InputError(f"the extension does not compile for OpenVINO {VERSION}: {cause}")


def find_extension(roles: Sequence[str], locate: Locate) -> Path:
    """The bundle's own extension, or the one that was rebuilt on this machine."""
    position_for_this_cpu(KERNELS, roles)
    if extension_role() in roles:
        return locate(roles.index(extension_role()))
    if (rebuilt := _rebuilt_path(_sources(roles, locate))).is_file():
        return rebuilt
    built = (role.split() for role in roles if role.startswith(f"{EXTENSION} "))
    versions = [f"OpenVINO {words[2]} on {words[1]}" for words in built if len(words) == 3]
    raise InputError(
        f"the extension is for {', '.join(versions) or 'another OpenVINO'}, and this is "
        f"{VERSION} on {this_architecture()}: run `bench` here, with a C++ compiler, to rebuild it"
    )


def rebuild_extension(roles: Sequence[str], locate: Locate) -> None:
    """Compiles it into this user's cache, unless one that loads here exists."""
    if extension_role() in roles:
        return
    sources = _sources(roles, locate)
    if (library := _rebuilt_path(sources)).is_file():
        return
    require_compiler()
    log.info("compiling the extension for OpenVINO %s", VERSION)
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            compile_extension(*sources, partial := Path(folder, library.name))
            partial.replace(library)
    except OSError as error:
        raise InputError(f"the extension cannot be saved ({error}): set HVEXPORT_CACHE") from error


def _sources(roles: Sequence[str], locate: Locate) -> tuple[Path, Path]:
    kernels = locate(position_for_this_cpu(KERNELS, roles))
    if EXTENSION_SOURCE not in roles:
        raise InputError("the bundle has no source for the extension: rebuild it")
    return locate(roles.index(EXTENSION_SOURCE)), kernels


def _rebuilt_path(sources: Sequence[Path]) -> Path:
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    return cache_folder() / "extensions" / f"{digest}.{VERSION}.so"
