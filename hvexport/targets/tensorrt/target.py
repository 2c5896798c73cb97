"""TensorRT: strongly typed ONNX, with symmetric Q/DQ placed as NVIDIA recommends."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from hvexport.graph.attention import find_attentions
from hvexport.graph.edit import (
    attribute,
    constant,
    module_of,
    nodes,
    operands,
    producer,
    sole_consumer,
)
from hvexport.graph.files import file_bytes
from hvexport.graph.shapes import infer_shapes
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
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import Session
from hvexport.runtime.backends.tensorrt.cuda import gpu_problem
from hvexport.runtime.backends.tensorrt.engine import TensorRtUnavailable, build_engine, tensorrt
from hvexport.runtime.backends.tensorrt.session import devices
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.memory import release_memory
from hvexport.runtime.progress import log
from hvexport.runtime.records import to_json
from hvexport.targets.base import GRAPH, UNOPTIMIZED, Compiled, Target, TuningConfig
from hvexport.targets.passes.qdq import insert_qdq
from hvexport.targets.tensorrt.attention import (
    find_projections,
    group_single_heads,
    pad_heads,
)
from hvexport.targets.tensorrt.feature_maps import (
    activate_before_transposing,
    linears_as_convolutions,
    pool_by_reduction,
    upsample_by_gathers,
)
from hvexport.targets.tensorrt.kernel_plan import count_kernels
from hvexport.targets.tensorrt.norms import expand_marked_norms, mark_long_norms
from hvexport.targets.tensorrt.projections import fold_biases, join_int8_siblings
from hvexport.targets.tensorrt.simulation import simulate


def _saving(point: QuantizationPoint, encoding: Encoding) -> float:
    """Only the ratios matter. Equalization fuses into the preceding kernel, so is nearly free."""
    unfolded_ops = (encoding.alpha > 0 and not point.absorbs_scale) + (
        encoding.shifted and not point.absorbs_shift
    )
    return 0.001 * point.macs + 0.03 * point.weights - 0.01 * unfolded_ops * point.input_size


class TensorRt(Target):
    name = "tensorrt"
    cost_model = CostModel(_saving, signed=True, depthwise=False, may_saturate=False)
    precisions = ("fp32", "fp16", "int8")
    half_in_graph = ("fp16", "int8")
    is_default = False
    verified_on = (OnnxRuntimeBackend.name, OpenVinoBackend.name)
    untimed_choice = "fp16"  # INT8 is often slower at small batches, and only the GPU can tell
    export_note = "not built or run on TensorRT: `hvexport build --target tensorrt` builds it"

    def __init__(self) -> None:
        # The engines whose kernels were counted, so that the winner is not built again.
        self._engines: WeakKeyDictionary[TemporaryModel, bytes] = WeakKeyDictionary()

    def tuning_parameters(self, precision: str) -> dict[str, tuple[Any, ...]]:
        if precision == "int8":  # only the portable graph is calibrated
            return {"fusions": (True, False)}
        return {GRAPH: ("lowered", UNOPTIMIZED)}

    def lower(
        self, model: ir.Model, config: TuningConfig, integers: Mapping[str, Integers]
    ) -> None:
        integers = dict(integers)
        if config.get("fusions", True):
            _prepare_fusions(model, integers)
        insert_qdq(model, integers, signed=True)
        tidy(model)
        _quantize_skips(model.graph)
        check_quantizers(model.graph)

    def open_for_accuracy(
        self, model: TemporaryModel, threads: int | None, settings: Mapping[str, Any]
    ) -> Session:
        """Simulated even where there is a GPU, so that the fallback level is the same anywhere."""
        return simulate(model.path, threads)

    def can_be_timed(self) -> bool:
        try:
            devices()
        except InputError:
            return False
        return True

    def open_for_timing(
        self, model: TemporaryModel, options: BuildOptions, settings: Mapping[str, Any]
    ) -> Session:
        return open_session(self.name, _finished(model)[0], settings=to_json(options.engine))

    def estimated_cost(self, model: TemporaryModel, options: BuildOptions) -> float | None:
        """The number of kernels. At a small batch, starting them takes much of the time."""
        try:
            tensorrt()
            content, attentions = _finished(model)
            plan = self._engines[model] = build_engine(content, options.engine)
            counts = count_kernels(plan, attentions)
        except TensorRtUnavailable:
            return None
        return None if counts is None else counts.kernels

    def compile(
        self, model: TemporaryModel, precision: str, stem: Path, options: BuildOptions
    ) -> Compiled:
        file, engine = stem.with_suffix(".onnx"), stem.with_suffix(".engine")
        settings, (content, attentions) = to_json(options.engine), _finished(model)
        file.write_bytes(content)
        release_memory()
        try:
            log.info("building the engine for %s/%s", self.name, stem.name)
            plan = self._engines.pop(model, None) or build_engine(
                content, options.engine, options.timing_cache
            )
        except TensorRtUnavailable as error:
            note = f"no engine was built, so the device will build it: {error}"
            return Compiled({file: MODEL}, settings, can_run_here=False, notes=[note])
        engine.write_bytes(plan)
        counts = count_kernels(plan, attentions)
        note = f"{self.name}/{stem.name}: {counts or 'kernels and fused attentions unknown'}"
        return Compiled({file: MODEL, engine: ENGINE}, settings, not gpu_problem(), [note], counts)

    def simulate(self, files: Sequence[ModelFile], threads: int | None) -> Session:
        return simulate(Path(str(with_role(files, MODEL)[0])), threads)


def _prepare_fusions(model: ir.Model, integers: dict[str, Integers]) -> None:
    """Heads are grouped after their Linears are lowered, since grouping hides those."""
    steps: list[Callable[[ir.Model], int]] = [
        partial(pad_heads, integers=integers),
        lambda own: fold_biases(find_projections(own.graph), integers),
        lambda own: join_int8_siblings(find_projections(own.graph), integers),
        group_single_heads,
        pool_by_reduction,
        upsample_by_gathers,
        activate_before_transposing,
        partial(linears_as_convolutions, int8_layers=integers),
        mark_long_norms,
    ]
    infer_shapes(model)
    for step in steps:
        if step(model):
            infer_shapes(model)


def _finished(stored: TemporaryModel) -> tuple[bytes, int]:
    """The ONNX file that TensorRT builds, and its number of attentions."""
    model = stored.load()
    if expand_marked_norms(model):
        infer_shapes(model)
    return file_bytes(model), len(find_attentions(model.graph))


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
