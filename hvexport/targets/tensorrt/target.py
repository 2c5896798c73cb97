"""TensorRT: strongly typed ONNX, with symmetric Q/DQ placed as NVIDIA recommends."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import (
    attribute,
    constant,
    module_of,
    nodes,
    operands,
    producer,
    sole_consumer,
)
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.options.build import BuildOptions
from hvexport.quantize.assignment import CostModel
from hvexport.quantize.encodings import Encoding
from hvexport.quantize.plan import Integers
from hvexport.quantize.points import QuantizationPoint
from hvexport.rewrites.simplify import tidy
from hvexport.runtime.backends.base import ENGINE, MODEL, ModelFile, with_role
from hvexport.runtime.backends.onnxruntime.backend import OnnxRuntimeBackend
from hvexport.runtime.backends.openvino.backend import OpenVinoBackend
from hvexport.runtime.backends.session import Session
from hvexport.runtime.backends.tensorrt.cuda import gpu_problem
from hvexport.runtime.backends.tensorrt.engine import TensorRtUnavailable, build_engine
from hvexport.runtime.errors import CheckFailed
from hvexport.runtime.memory import release_memory
from hvexport.runtime.progress import log
from hvexport.runtime.records import to_json
from hvexport.targets.base import Compiled, Target, TuningConfig
from hvexport.targets.passes.qdq import insert_qdq
from hvexport.targets.tensorrt.simulation import simulate


def _saving(point: QuantizationPoint, encoding: Encoding) -> float:
    """Only the ratios matter. Equalization fuses into the preceding kernel, so is nearly free."""
    unfolded_ops = (encoding.alpha > 0 and not point.absorbs_scale) + (
        encoding.shifted and not point.absorbs_shift
    )
    return 0.001 * point.macs + 0.03 * point.weights - 0.01 * unfolded_ops * point.input_size


class TensorRt(Target):
    """Attention needs no lowering, since the portable graph has the pattern that TensorRT fuses.

    That is rank 4, with the scale folded into the queries and only a bias between the first MatMul
    and the softmax.
    """

    name = "tensorrt"
    cost_model = CostModel(_saving, signed=True, depthwise=False, may_saturate=False)
    precisions = ("fp32", "fp16", "int8")
    half_in_graph = ("fp16", "int8")
    is_default = False
    verified_on = (OnnxRuntimeBackend.name, OpenVinoBackend.name)
    untimed_choice = "fp16"  # INT8 is often slower at small batches, and only the GPU can tell
    export_note = "not built or run on TensorRT: `hvexport build --target tensorrt` builds it"

    def lower(
        self, model: ir.Model, config: TuningConfig, integers: Mapping[str, Integers]
    ) -> None:
        insert_qdq(model, integers, signed=True)
        tidy(model)
        _quantize_skips(model.graph)
        check_quantizers(model.graph)

    def open_for_tuning(
        self, model: TemporaryModel, threads: int | None, settings: Mapping[str, Any], timed: bool
    ) -> Session:
        """Simulated even where there is a GPU, so that every machine makes the same file."""
        return simulate(model.path, threads)

    def compile(
        self, model: TemporaryModel, precision: str, stem: Path, options: BuildOptions
    ) -> Compiled:
        (file,) = super().compile(model, precision, stem, options).files
        settings, engine = to_json(options.engine), stem.with_suffix(".engine")
        release_memory()
        try:
            log.info("building the engine for %s/%s", self.name, stem.name)
            engine.write_bytes(build_engine(file, options.engine, options.timing_cache))
        except TensorRtUnavailable as error:
            note = f"no engine was built, so the device will build it: {error}"
            return Compiled({file: MODEL}, settings, can_run_here=False, notes=[note])
        return Compiled({file: MODEL, engine: ENGINE}, settings, can_run_here=not gpu_problem())

    def simulate(self, files: Sequence[ModelFile], threads: int | None) -> Session:
        return simulate(Path(str(with_role(files, MODEL)[0])), threads)


def _quantize_skips(graph: ir.Graph) -> None:
    """An INT8 convolution fuses the Add after it only if the skip input is quantized too."""
    for conv in nodes(graph, "Conv"):
        add = sole_consumer(conv.outputs[0], "Add")
        if add is None or producer(conv.inputs[0], "DequantizeLinear") is None:
            continue
        for index, skip in enumerate(operands(add)):
            quantizer = next((n for n in skip.consumers() if n.op_type == "QuantizeLinear"), None)
            if quantizer is not None:
                add.replace_input_with(index, quantizer.outputs[0].consumers()[0].outputs[0])
    graph.sort()


def check_quantizers(graph: ir.Graph) -> None:
    """Rejects Q/DQ nodes that TensorRT's builder would accept and then compute incorrectly."""
    for node in nodes(graph, "QuantizeLinear", "DequantizeLinear"):
        stored, scale, zero = (constant(value) for value in (*node.inputs, None)[:3])
        fault = None
        if zero is None or zero.dtype != np.int8 or zero.any():
            fault = "its zero point is not an int8 zero"
        elif scale is None or not (scale > 0).all():
            fault = "its scale is not a positive constant"
        elif stored is None and scale.size > 1:
            fault = "it scales an activation by channel"
        elif stored is not None and scale.size > 1:
            axis = attribute(node, "axis", 1) % stored.ndim
            readers = {reader.op_type for reader in node.outputs[0].consumers()}
            if any(axis != (0 if op == "Conv" else stored.ndim - 1) for op in readers):
                fault = "it scales weights along another axis than their outputs"
        if fault:
            raise CheckFailed(
                f"TensorRT would misread {node.op_type} in {module_of(node) or node.name}: {fault}"
            )
