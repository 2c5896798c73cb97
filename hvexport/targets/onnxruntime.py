"""ONNX Runtime on a CPU."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from hvexport.quantize.encodings import Encoding
from hvexport.quantize.placement import Rules
from hvexport.quantize.plan import Integers
from hvexport.quantize.sites import Site
from hvexport.rewrites.layout import LayoutStyle
from hvexport.rewrites.simplify import tidy
from hvexport.targets.base import Form, Target
from hvexport.targets.forms import restructure
from hvexport.targets.forms.averages import mean_by_matrix, resample_by_matrices
from hvexport.targets.forms.integer_kernels import insert_integer_kernels
from hvexport.targets.forms.norms import whole_map_norms_by_instance

# Each of these fusions is slower on a CPU than the operators that it replaces.
_SLOW_FUSIONS = ["BiasGeluFusion", "MatMulAddFusion", "SkipLayerNormFusion"]


def _saving(site: Site, encoding: Encoding) -> float:
    scales, shifts = encoding.strength > 0, encoding.shifted
    passes = (scales and not site.absorbs_scale) + (shifts and not site.absorbs_shift)
    arithmetic = (0.016 if site.is_depthwise else 0.0026) * site.multiply_adds
    return arithmetic + 0.03 * site.weights - (0.06 + 0.12 * passes) * site.input_size


class OnnxRuntime(Target):
    name = "onnxruntime"
    rules = Rules(_saving, quantizes_conv_outputs=True)
    writable = ("fp32", "fp16", "int8")
    half_in_graph = ("fp16",)

    def native(self) -> tuple[str, ...]:
        return ("fp32", "int8")

    def knobs(self, precision: str) -> dict[str, tuple[Any, ...]]:
        if precision == "fp16":
            return {"pointwise": ("attention",), "moves": ("transpose",)}
        moves = {"moves": ("transpose", "gather")}
        if precision == "int8":
            return {"pointwise": ("matmul",), **moves, "depthwise": (True, False)}
        return {"pointwise": ("attention", "matmul"), **moves}

    def lower(self, model: ir.Model, form: Form, integers: Mapping[str, Integers]) -> None:
        style = LayoutStyle(form["pointwise"], swap_apart=True)
        resample_by_matrices(model)
        if integers:
            # The second layout then moves 8-bit data, and cancels the convolutions' transposes.
            restructure(model, style)
            insert_integer_kernels(model, integers)
        restructure(model, style, gather_transposes=form["moves"] == "gather")
        mean_by_matrix(model)
        whole_map_norms_by_instance(model)
        tidy(model)

    def settings(self, precision: str, form: Form) -> dict[str, Any]:
        return {"disabled_optimizers": _SLOW_FUSIONS}
