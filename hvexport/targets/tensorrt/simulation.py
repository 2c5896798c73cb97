"""Simulates an FP16 or Q/DQ model on the CPU exactly as written, without runtime optimizations.

ONNX Runtime runs most FP16 operators in FP32 and drops the casts between them, which would hide
an overflow. Here every FP16 tensor is really rounded, and Q/DQ is left unfused. Attention's two
products also keep their running sums in FP16, as TensorRT's fused kernel may.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from hvexport.graph.attention import find_attentions
from hvexport.graph.edit import Emitter, attribute, constant, nodes, operands, redirect, replace
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.quantize.half import FLOAT, HALF
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import Session
from hvexport.runtime.memory import release_memory

_EXACT = {"Concat", "Gather", "MaxPool", "Pad", "Relu", "Reshape", "Slice", "Split", "Transpose"}
_TENSOR_CORE_STEP = 16  # products that one instruction adds before it rounds
_MOST_STEPS = 32


def simulate(file: Path, threads: int | None = None) -> Session:
    with tempfile.TemporaryDirectory(prefix="hvexport-") as scratch:
        temporary = TemporaryModel(_in_fp32(ir.from_proto(onnx.load(file))), Path(scratch))
        release_memory()
        settings = {"graph_optimization_level": "ORT_DISABLE_ALL"}
        return open_session(
            "onnxruntime", temporary.path, threads=threads, settings=settings, timed=False
        )


def _in_fp32(model: ir.Model) -> ir.Model:
    graph = model.graph
    for attention in find_attentions(graph):
        if attention.mix.outputs[0].dtype == attention.scores.outputs[0].dtype == HALF:
            _sum_in_steps(attention.scores, is_softmax=False)
            _sum_in_steps(attention.mix, is_softmax=attention.between[-1].op_type == "Softmax")
    for value in graph.initializers.values():
        if value.dtype == HALF:
            wide = np.asarray(constant(value), np.float32)
            value.const_value, value.dtype = ir.tensor(wide, name=value.name), FLOAT
    for node in nodes(graph, "DequantizeLinear"):
        _fold_weights(node)
    for node in list(graph):
        if node.op_type == "Cast" and attribute(node, "to") == HALF:
            node.attributes["to"] = ir.AttrInt64("to", int(FLOAT))
        for value in node.outputs:
            if value.dtype == HALF:
                value.type = ir.TensorType(FLOAT)
                if node.op_type not in _EXACT:
                    _round(node, value)
    graph.sort()
    RemoveUnusedNodesPass()(model)
    return model


def _sum_in_steps(product: ir.Node, is_softmax: bool) -> None:
    """Splits a MatMul into partial sums, each of which is then rounded like any FP16 tensor.

    A fused kernel divides by the softmax's sum last, so the largest weight of each row is 1.
    """
    emit, (left, right) = Emitter(product), operands(product)
    length = left.shape[-1] if left.shape else None
    if not isinstance(length, int) or len(right.shape or ()) < 2:
        return

    def half(op_type: str, *inputs: Any) -> ir.Value:
        value = emit(op_type, *inputs)
        value.dtype = HALF
        return value

    peak = half("ReduceMax", left, [-1]) if is_softmax else None
    weights = half("Div", left, peak) if peak else left
    step, total = max(_TENSOR_CORE_STEP, -(-length // _MOST_STEPS)), None
    for start in range(0, length, step):
        span = [start], [start + step]
        part = emit(
            "MatMul", half("Slice", weights, *span, [-1]), half("Slice", right, *span, [-2])
        )
        total = half("Add", total, part) if total else half("Identity", part)
    assert total is not None
    replace(product.outputs[0], half("Mul", total, peak) if peak else total)


def _fold_weights(node: ir.Node) -> None:
    quantized, steps = (constant(value) for value in operands(node)[:2])
    if quantized is not None and steps is not None:
        axis = attribute(node, "axis", 1) % quantized.ndim
        weight = quantized * steps.reshape(-1, *[1] * (quantized.ndim - axis - 1))
        if node.outputs[0].dtype == HALF:
            weight = weight.astype(np.float16)
        replace(node.outputs[0], Emitter(node).const(weight.astype(np.float32)))


def _round(node: ir.Node, value: ir.Value) -> None:
    emit = Emitter(node)
    narrow = emit.node("Cast", [None], to=int(HALF))
    redirect(value, emit("Cast", narrow.outputs[0], to=int(FLOAT)))
    narrow.replace_input_with(0, value)
