"""ONNX Runtime on a CPU."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from hvexport.quantize.encodings import Encoding
from hvexport.quantize.placement import Rules
from hvexport.quantize.plan import Integers
from hvexport.quantize.sites import Site
from hvexport.rewrites.affines import fold_affines
from hvexport.rewrites.layout import LayoutStyle
from hvexport.rewrites.simplify import tidy
from hvexport.targets.base import Form, Target
from hvexport.targets.forms import restructure
from hvexport.targets.forms.averages import mean_by_matrix, resample_by_matrices
from hvexport.targets.forms.fused_kernels import (
    fuse_product_transposes,
    fuse_silus,
    fuse_small_biases,
)
from hvexport.targets.forms.integer_kernels import insert_integer_kernels
from hvexport.targets.forms.maxima import max_pool_by_reduction
from hvexport.targets.forms.norms import norms_by_instance
from hvexport.targets.forms.packing import pack_broadcasts, pack_dot_products

# Each of these fusions is slower on a CPU than the operators that it replaces.
_SLOW_FUSIONS = ["BiasGeluFusion", "MatMulAddFusion", "SkipLayerNormFusion"]


def _saving(site: Site, encoding: Encoding) -> float:
    scales, shifts = encoding.strength > 0, encoding.shifted
    passes = (scales and not site.absorbs_scale) + (shifts and not site.absorbs_shift)
    passes = passes or (site.reads_norm and (scales or shifts))  # it loses the leaner kernel
    arithmetic = (0.016 if site.is_depthwise else 0.0026) * site.multiply_adds
    reorders = 0.12 * site.is_conv  # a float convolution among tokens must have its own layout
    return arithmetic + 0.03 * site.weights + (reorders - 0.06 - 0.12 * passes) * site.input_size


class OnnxRuntime(Target):
    name = "onnxruntime"
    rules = Rules(_saving, {"Gelu": 0.21, "silu": 0.09}, quantizes_conv_outputs=True)
    writable = ("fp32", "fp16", "int8")
    half_in_graph = ("fp16",)

    def native(self) -> tuple[str, ...]:
        return ("fp32", "int8")

    def knobs(self, precision: str) -> dict[str, tuple[Any, ...]]:
        knobs: dict[str, tuple[Any, ...]] = {
            "pointwise": ("matmul",) if precision == "int8" else ("attention", "matmul"),
            "heads": ("in place", "moved"),
            "norms": ("instance", "layer"),
            "moves": ("transpose", "gather"),
        }
        if precision == "int8":
            knobs["depthwise"] = (True, False)
        return {} if precision == "fp16" else knobs

    def lower(self, model: ir.Model, form: Form, integers: Mapping[str, Integers]) -> None:
        if not form:  # FP16 is for other providers, which want the standard operators
            return
        style = LayoutStyle(
            form["pointwise"], rows_outermost=form["heads"] == "in place", leading_one=False
        )
        resample_by_matrices(model)
        max_pool_by_reduction(model)
        if integers:
            # The second layout then moves 8-bit data, and cancels the convolutions' transposes.
            restructure(model, style)
            insert_integer_kernels(model, integers)
            fold_affines(model)
        restructure(model, style, gather_transposes=form["moves"] == "gather")
        mean_by_matrix(model)
        norms_by_instance(model, rows_too=form["norms"] == "instance")
        pack_dot_products(model, ())
        pack_broadcasts(model)
        for step in (fuse_silus, fuse_small_biases, fuse_product_transposes, tidy):
            step(model)

    def settings(self, precision: str, form: Form) -> dict[str, Any]:
        return {
            "disabled_optimizers": _SLOW_FUSIONS,
            "session.disable_quant_qdq": "1",
            # Its memory pattern shares buffers all the same, and then runs up to a fifth faster.
            "enable_mem_reuse": False,
        }
