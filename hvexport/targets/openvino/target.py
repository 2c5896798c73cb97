"""OpenVINO, tuned on its CPU plug-in."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import onnx_ir as ir
import openvino as ov
from openvino._offline_transformations import apply_moc_transformations

from hvexport.graph.statistics import GraphStatistics
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.options.build import BuildOptions
from hvexport.quantize.assignment import CostModel
from hvexport.quantize.encodings import Encoding
from hvexport.quantize.plan import Integers
from hvexport.quantize.points import QuantizationPoint
from hvexport.rewrites.layout import LayoutStyle
from hvexport.rewrites.simplify import tidy
from hvexport.runtime.backends.base import MODEL, WEIGHTS, ModelFile, with_role
from hvexport.runtime.backends.openvino import session
from hvexport.runtime.backends.openvino.session import HINT, core
from hvexport.runtime.backends.session import as_session_error
from hvexport.runtime.machine import this_machine
from hvexport.targets.base import Alternative, Compiled, Target, TuningConfig
from hvexport.targets.openvino.epilogues import finish_before_transposing, separate_transposes
from hvexport.targets.openvino.linears import linears_by_convolution
from hvexport.targets.openvino.pools import pool_by_convolution
from hvexport.targets.openvino.quantizers import (
    gather_bytes,
    quantize_early,
    separate_from_float_layers,
)
from hvexport.targets.openvino.views import chain_reshapes, overwrite_private_operands
from hvexport.targets.passes.averages import mean_by_matrix, resample_by_matrices
from hvexport.targets.passes.maxima import max_pool_by_reduction
from hvexport.targets.passes.packing import pack_dot_products
from hvexport.targets.passes.qdq import insert_qdq
from hvexport.targets.passes.restructure import restructure

_NOT_OPERATORS = ("Const", "Parameter", "Result")
_HINTS = {"fp16": "f16", "bf16": "bf16"}


def _saving(point: QuantizationPoint, encoding: Encoding) -> float:
    # Equalization fuses into the preceding kernel, unless that is a norm.
    equalizing = (0.1 if point.reads_norm else 0.02) * (encoding.alpha > 0 or encoding.shifted)
    arithmetic = (0.008 if point.is_depthwise else 0.0026) * point.macs
    quantizing = 1000 + (0.02 + equalizing) * point.input_size
    return arithmetic + 0.03 * point.weights - quantizing


def _lacks_vnni() -> bool:
    flags = this_machine().instruction_sets
    is_capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ("AVX2", "AVX512_CORE")
    return "avx2" in flags and (is_capped or not any("vnni" in flag for flag in flags))


class OpenVino(Target):
    name = "openvino"
    cost_model = CostModel(_saving, {"SiLU": 0.12, "Gelu": 0.087, "hinge": 0.033, "hinges": 0.055})
    precisions = ("fp32", "fp16", "bf16", "int8")
    cpu_dependent = tuple(_HINTS)
    seldom_faster = (("pointwise", "conv"), ("averages", "native"))
    verified_on = (name,)
    times_unoptimized = True

    def auto_precisions(self) -> tuple[str, ...]:
        return tuple(session.precisions())

    def tuning_parameters(self, precision: str) -> dict[str, tuple[Any, ...]]:
        parameters: dict[str, tuple[Any, ...]] = {
            "pointwise": ("matmul", "attention", "conv"),
            "averages": ("matrix", "native"),
        }
        if precision == "int8":
            halves = [name for name in _HINTS if name in self.auto_precisions()]
            parameters |= {"depthwise": (True, False), "floats": ("fp32", *halves)}
            parameters["linears"] = ("matmul", "conv")
        return parameters

    def preferred_here(self, precision: str) -> dict[str, Any]:
        return {"linears": "conv"} if precision == "int8" and _lacks_vnni() else {}

    def for_other_cpus(self, precision: str, config: TuningConfig) -> list[Alternative]:
        if precision == "fp32" and "fp16" not in self.auto_precisions():  # ARM and GPUs have it
            return [Alternative("fp16", "fp16", config)]
        if precision != "int8":
            return []
        form = "matmul" if config["linears"] == "conv" else "conv"
        return [Alternative(f"int8-{form}", "int8", {**config, "linears": form, "floats": "fp32"})]

    def lower(
        self, model: ir.Model, config: TuningConfig, integers: Mapping[str, Integers]
    ) -> None:
        if config["averages"] == "matrix":
            pool_by_convolution(model)
            resample_by_matrices(model)
            max_pool_by_reduction(model)
        restructure(model, LayoutStyle(config["pointwise"]))
        mean_by_matrix(model)
        if config.get("linears") == "conv":
            linears_by_convolution(model, integers)
        finish_before_transposing(model)
        pack_dot_products(model, integers)
        insert_qdq(model, integers, signed=False)
        tidy(model)
        separate_transposes(model)
        for place_quantizers in (quantize_early, gather_bytes, separate_from_float_layers):
            place_quantizers(model)
        chain_reshapes(model)
        overwrite_private_operands(model)

    def settings(self, precision: str, config: TuningConfig) -> dict[str, Any]:
        return {HINT: _HINTS.get(config.get("floats", precision), "f32")}

    def compile(
        self, model: TemporaryModel, precision: str, stem: Path, options: BuildOptions
    ) -> Compiled:
        return Compiled(write_ir(core(), model, precision, stem))

    def statistics(self, files: Sequence[ModelFile]) -> GraphStatistics:
        layers = ElementTree.parse(str(with_role(files, MODEL)[0])).iterfind("layers/layer")
        operators = [layer for layer in layers if layer.get("type") not in _NOT_OPERATORS]
        ranks = [
            len(port.findall("dim")) for op in operators for port in op.iterfind("output/port")
        ]
        transposes = sum(operator.get("type") == "Transpose" for operator in operators)
        return GraphStatistics(len(operators), transposes, max(ranks, default=0))


def write_ir(reader: Any, model: TemporaryModel, precision: str, stem: Path) -> dict[Path, str]:
    """Converts with the core `reader`, and returns the role of each file."""
    file = stem.with_suffix(".xml")
    with as_session_error("OpenVINO cannot read the model"):
        converted = reader.read_model(model.path)
        if precision == "int8":
            # `convert_model` does this too. If Q/DQ is left as read, an application's
            # PrePostProcessor folds the pairs apart, and every layer then runs in float.
            apply_moc_transformations(converted, cf=False)
    try:
        ov.save_model(converted, file, compress_to_fp16=precision == "fp16")
    except RuntimeError as error:  # how it reports a full disk
        raise OSError(0, "OpenVINO cannot write the file; is the disk full?", str(file)) from error
    return {file: MODEL, stem.with_suffix(".bin"): WEIGHTS}
