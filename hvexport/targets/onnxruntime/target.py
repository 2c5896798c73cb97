"""ONNX Runtime on a CPU."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from hvexport.quantize.assignment import CostModel
from hvexport.quantize.encodings import Encoding
from hvexport.quantize.plan import Integers
from hvexport.quantize.points import QuantizationPoint
from hvexport.rewrites.affines import fold_affines
from hvexport.rewrites.layout import LayoutStyle
from hvexport.rewrites.simplify import tidy
from hvexport.targets.base import GRAPH, UNOPTIMIZED, Target, TuningConfig
from hvexport.targets.onnxruntime.broadcasts import pack_broadcasts
from hvexport.targets.onnxruntime.fused_kernels import (
    fuse_product_transposes,
    fuse_silus,
    fuse_small_biases,
)
from hvexport.targets.onnxruntime.integer_kernels import insert_integer_kernels
from hvexport.targets.onnxruntime.norms import norms_by_instance
from hvexport.targets.onnxruntime.pointwise import pointwise_by_matmul
from hvexport.targets.passes.averages import mean_by_matrix, resample_by_matrices
from hvexport.targets.passes.maxima import max_pool_by_reduction
from hvexport.targets.passes.packing import pack_dot_products
from hvexport.targets.passes.restructure import restructure

# Each of these fusions is slower on a CPU than the operators that it replaces.
_SLOW_FUSIONS = ["BiasGeluFusion", "MatMulAddFusion", "SkipLayerNormFusion"]


def _saving(point: QuantizationPoint, encoding: Encoding) -> float:
    scales, shifts = encoding.alpha > 0, encoding.shifted
    passes = (scales and not point.absorbs_scale) + (shifts and not point.absorbs_shift)
    # A norm that absorbs the equalization can no longer use the faster kernel.
    passes = passes or (point.reads_norm and (scales or shifts))
    arithmetic = (0.016 if point.is_depthwise else 0.0026) * point.macs
    reorders = 0.12 * point.is_conv  # a float convolution among tokens needs layout conversions
    return arithmetic + 0.03 * point.weights + (reorders - 0.06 - 0.12 * passes) * point.input_size


class OnnxRuntime(Target):
    name = "onnxruntime"
    cost_model = CostModel(_saving, {"Gelu": 0.21, "silu": 0.09}, quantizes_conv_outputs=True)
    precisions = ("fp32", "fp16", "int8")
    half_in_graph = ("fp16",)
    seldom_faster = (("norms", "layer"), ("moves", "gather"))
    times_unoptimized = True

    def auto_precisions(self) -> tuple[str, ...]:
        return ("fp32", "int8")

    def tuning_parameters(self, precision: str) -> dict[str, tuple[Any, ...]]:
        parameters: dict[str, tuple[Any, ...]] = {
            "pointwise": ("matmul",) if precision == "int8" else ("attention", "matmul"),
            "heads": ("in place", "moved"),
            "norms": ("instance", "layer"),
            "moves": ("transpose", "gather"),
        }
        if precision == "int8":
            parameters["depthwise"] = (True, False)
        return {} if precision == "fp16" else parameters

    def lower(
        self, model: ir.Model, config: TuningConfig, integers: Mapping[str, Integers]
    ) -> None:
        if not config:  # FP16 is for other execution providers, which need standard operators
            return
        style = LayoutStyle(
            config["pointwise"], rows_outermost=config["heads"] == "in place", leading_one=False
        )
        resample_by_matrices(model)
        max_pool_by_reduction(model)
        if integers:
            # The second layout pass moves 8-bit data and cancels the convolutions' Transposes.
            restructure(model, style)
            pointwise_by_matmul(model)
            insert_integer_kernels(model, integers)
            fold_affines(model)
        restructure(model, style, gather_transposes=config["moves"] == "gather")
        mean_by_matrix(model)
        norms_by_instance(model, rows_too=config["norms"] == "instance")
        pack_dot_products(model, ())
        pack_broadcasts(model)
        for step in (fuse_silus, fuse_small_biases, fuse_product_transposes, tidy):
            step(model)

    def settings(self, precision: str, config: TuningConfig) -> dict[str, Any]:
        if config.get(GRAPH) == UNOPTIMIZED:
            return {}
        return {
            "disabled_optimizers": _SLOW_FUSIONS,
            "session.disable_quant_qdq": "1",
            # Memory patterns still share buffers without this, and run up to 20% faster.
            "enable_mem_reuse": False,
        }
