"""Simulates an FP16 or Q/DQ model on the CPU exactly as written, without runtime optimizations.

ONNX Runtime runs most FP16 operators in FP32 and drops the casts between them, which would hide
an overflow. Here every FP16 tensor is really rounded, and Q/DQ is left unfused.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from hvexport.graph.edit import Emitter, attribute, constant, nodes, operands, redirect, replace
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.quantize.half import FLOAT, HALF
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import Session
from hvexport.runtime.memory import release_memory

_EXACT = {"Concat", "Gather", "MaxPool", "Pad", "Relu", "Reshape", "Slice", "Split", "Transpose"}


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
