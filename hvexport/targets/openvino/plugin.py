"""The fused kernels as an extension of OpenVINO."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import openvino as ov
from openvino.frontend import ConversionExtension
from openvino.utils.node_factory import NodeFactory

from hvexport.graph.temporary_model import TemporaryModel
from hvexport.kernels.link import HOST, archive
from hvexport.options.build import BuildOptions
from hvexport.quantize.plan import Integers
from hvexport.runtime.backends.memory_files import memory_file
from hvexport.runtime.backends.native.files import this_architecture
from hvexport.runtime.backends.openvino.extension import (
    compile_extension,
    extension_role,
    require_compiler,
)
from hvexport.runtime.backends.openvino.session import HINT, VERSION
from hvexport.runtime.backends.plugins import EXTENSION_SOURCE, KERNELS
from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.errors import InputError
from hvexport.targets.base import Compiled, TuningConfig
from hvexport.targets.native.target import instruction_sets_for
from hvexport.targets.openvino.target import OpenVino, write_ir
from hvexport.targets.passes.qdq import insert_qdq
from hvexport.targets.plugins import PluginTarget, fuse_regions


class OpenVinoPlugin(PluginTarget):
    name = OpenVino.name

    def require_machine(self) -> None:
        super().require_machine()
        require_compiler()

    def lower_for_runtime(self, model: ir.Model, integers: Mapping[str, Integers]) -> None:
        insert_qdq(model, integers, signed=False)

    def settings(self, precision: str, config: TuningConfig) -> dict[str, Any]:
        return {HINT: "f32"}

    def compile(
        self, model: TemporaryModel, precision: str, stem: Path, options: BuildOptions
    ) -> Compiled:
        # A conversion that is written in Python can only be for the default domain.
        graph, chosen = model.load(), instruction_sets_for(options)
        kernels = fuse_regions(graph, chosen, "", options.exact_activations)
        (source := Path(f"{stem}.cpp")).write_text(_with_headers("openvino.cpp"))
        archives = {name: Path(f"{stem}.{name}.a") for name in kernels.objects}
        for name, path in archives.items():
            archive(kernels.objects[name], ["region.c"], name, path)
        library = Path(f"{stem}.{this_architecture()}.so")
        try:
            compile_extension(source, archives[this_architecture()], library)
        except InputError as error:
            raise SessionError(str(error)) from error
        fused = TemporaryModel(graph, model.path.parent.parent)
        files = write_ir(_core_that_reads(kernels.names, library), fused, precision, stem)
        files |= {library: extension_role(), source: EXTENSION_SOURCE}
        files |= {path: f"{KERNELS} {name}" for name, path in archives.items()}
        return Compiled(files, notes=[f"the OpenVINO extension is for OpenVINO {VERSION}"])


def _core_that_reads(operators: Sequence[str], library: Path) -> Any:
    """A core that converts these ONNX operators to the extension's operations."""
    core, factory = ov.Core(), NodeFactory()
    factory.add_extension(memory_file(library.read_bytes()))

    def convert(name: str, node: Any) -> Any:
        inputs = [node.get_input(index) for index in range(node.get_input_size())]
        return factory.create(name, inputs).outputs()

    core.add_extension([ConversionExtension(name, partial(convert, name)) for name in operators])
    return core


def _with_headers(name: str) -> str:
    """A source file with the host's own headers written into it."""
    text = (HOST / name).read_text().replace("#pragma once\n", "")
    return re.sub(r'#include "(.+)"\n', lambda found: _with_headers(found[1]), text)
