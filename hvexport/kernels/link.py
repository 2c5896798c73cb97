"""Turns LLVM modules into object files, and links them with a host into a library."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from hvexport.runtime.backends.session import SessionError

HOST = Path(__file__).with_name("host")
_PROCESSORS = {"x86-64": "x86_64", "aarch64": "aarch64"}
_OLDEST_GLIBC = "2.17"
_SHARED_SOURCES = ("cpu.c", "instance.c", "jobs.c")


@lru_cache(maxsize=16)  # a build compiles the same kernels to tune, to save and for plugins
def object_code(text: str, architecture: str, features: str = "") -> bytes:
    import llvmlite.binding as llvm  # it is installed only on Linux

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{_PROCESSORS[architecture]}-unknown-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine(
        "generic", features, opt=2, reloc="pic", codemodel="small"
    )
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        # The kernels are already unrolled and vectorized as they should be.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(
            module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
        )
        return bytes(machine.emit_object(module))


def link(objects: Sequence[bytes], host: Sequence[str], architecture: str, library: Path) -> None:
    """`host` names the C files that are needed besides those that every host shares."""
    with _folder_of(objects) as folder:
        flags = ("-shared", "-Wl,-z,defs", f"-Wl,-soname,{library.name}", "-o", "library.so")
        _zig(folder, *_compiler(architecture), *flags, *_sources(host), *_object_files(folder))
        library.write_bytes((folder / "library.so").read_bytes())


def archive(objects: Sequence[bytes], host: Sequence[str], architecture: str, path: Path) -> None:
    """As `link`, but writes a static library, which another compiler links."""
    with _folder_of(objects) as folder:
        _zig(folder, *_compiler(architecture), "-c", *_sources(host))
        _zig(folder, "ar", "rcsD", "library.a", *_object_files(folder))
        path.write_bytes((folder / "library.a").read_bytes())


@contextmanager
def _folder_of(objects: Sequence[bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="hvexport-") as folder:
        for number, content in enumerate(objects):
            Path(folder, f"{number}.o").write_bytes(content)
        yield Path(folder)


def _object_files(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*.o"))


def _sources(host: Sequence[str]) -> list[str]:
    return [str(HOST / name) for name in (*host, *_SHARED_SOURCES)]


def _compiler(architecture: str) -> list[str]:
    target = f"{_PROCESSORS[architecture]}-linux-gnu.{_OLDEST_GLIBC}"
    return ["cc", "-target", target, "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-pthread"]


def _zig(folder: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "ziglang", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SessionError(f"the kernels could not be linked: {done.stderr.strip()[-600:]}")
