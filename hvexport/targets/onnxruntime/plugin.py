"""The fused kernels as custom operators of ONNX Runtime."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from hvexport.graph.temporary_model import TemporaryModel
from hvexport.options.build import BuildOptions
from hvexport.quantize.plan import Integers
from hvexport.targets.base import Compiled
from hvexport.targets.native.target import instruction_sets_for
from hvexport.targets.onnxruntime.integer_kernels import insert_integer_kernels
from hvexport.targets.onnxruntime.target import OnnxRuntime
from hvexport.targets.plugins import PluginTarget, write_custom_operators


class OnnxRuntimePlugin(PluginTarget):
    name = OnnxRuntime.name

    def lower_for_runtime(self, model: ir.Model, integers: Mapping[str, Integers]) -> None:
        insert_integer_kernels(model, integers)

    def compile(
        self, model: TemporaryModel, precision: str, stem: Path, options: BuildOptions
    ) -> Compiled:
        chosen = instruction_sets_for(options)
        return Compiled(write_custom_operators(model, chosen, stem, options.exact_activations))
