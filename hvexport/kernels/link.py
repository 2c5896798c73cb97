"""Turns LLVM modules into object files, and links them with the host into a shared library."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from hvexport.runtime.backends.session import SessionError

HOST = Path(__file__).with_name("host")
_PROCESSORS = {"x86-64": "x86_64", "aarch64": "aarch64"}
_OLDEST_GLIBC = "2.17"


@lru_cache(maxsize=8)  # a build compiles the same kernels to tune them and to save them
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


def link(objects: Sequence[bytes], architecture: str, library: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="hvexport-") as folder:
        names = [f"{number}.o" for number in range(len(objects))]
        for name, content in zip(names, objects, strict=True):
            Path(folder, name).write_bytes(content)
        command = [
            *(sys.executable, "-m", "ziglang", "cc"),
            *("-target", f"{_PROCESSORS[architecture]}-linux-gnu.{_OLDEST_GLIBC}"),
            *("-O2", "-g0", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
            *("-Wl,-z,defs", f"-Wl,-soname,{library.name}", "-o", "library.so"),
            *sorted(map(str, HOST.glob("*.c"))),
            *names,
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SessionError(f"the kernels could not be linked: {done.stderr.strip()[-600:]}")
        library.write_bytes(Path(folder, "library.so").read_bytes())
