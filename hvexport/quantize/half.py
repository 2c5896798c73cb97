"""Converts a graph to FP16, except for the operators that would overflow or lose precision."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from hvexport.graph.edit import Emitter, attribute, constant, operands, producer, redirect
from hvexport.graph.evaluate import Evaluator, Feeds
from hvexport.quantize.tails import post_processing

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16

LIMITS = (8192.0, 512.0, 32.0)
"""For each fallback level, the magnitude above which a tensor stays in FP32.

The first leaves 8x headroom below FP16's largest number for unseen images. The others also preserve
the precision that a large sum needs.
"""

_SMALLEST = 2.0**-10  # a tensor that never exceeds this is mostly subnormal in FP16
_CONSTANT_ERROR = 2e-3
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_ALWAYS_FLOAT = {
    *("ConstantOfShape", "Constant", "If", "Loop", "Scan", "Range", "CumSum", "NonMaxSuppression"),
}


def magnitudes(model: ir.Model, batches: Iterable[Feeds]) -> dict[str, float]:
    """The largest magnitude that each computed float tensor reaches, by name."""
    probed, names, peaks = model.clone(), [], []
    for node in list(probed.graph):
        for value in node.outputs:
            if value.dtype == FLOAT and isinstance(value.type, ir.TensorType):
                emit = Emitter(node)
                names.append(value.name or "")
                peaks.append(emit("ReduceMax", emit("Abs", value), keepdims=0))
    probed.graph.sort()
    run, largest = Evaluator(probed, peaks), np.zeros(len(names))
    for feeds in batches:
        largest = np.maximum(largest, np.nan_to_num(run(feeds), nan=np.inf))
    return dict(zip(names, largest.tolist(), strict=True))


def to_half(model: ir.Model, peaks: dict[str, float], limit: float) -> list[ir.Node]:
    """Converts in place, and returns the nodes left in FP32. Inputs and outputs stay FP32."""
    graph = model.graph
    floats = [n for n in graph if any(v.dtype == FLOAT for v in (*operands(n), *n.outputs))]
    tail = post_processing(graph)  # FP16 would round boxes to whole pixels, and make scores tie
    kept = _with_quantizers({n for n in floats if n in tail or _needs_float(n, peaks, limit)})
    converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
    was_float = {value for node in floats for value in operands(node) if value.dtype == FLOAT}
    for node in floats:
        dtype, emit = FLOAT if node in kept else HALF, Emitter(node)
        for index, value in enumerate(node.inputs):
            if value in was_float and value and value.dtype != dtype and _is_generic(node, index):
                if (value, dtype) not in converted:
                    converted[value, dtype] = _as_type(emit, value, dtype, node)
                node.replace_input_with(index, converted[value, dtype])
        if dtype == HALF:
            _retype_outputs(node)
    graph.sort()
    RemoveUnusedNodesPass()(model)
    return [node for node in floats if node in kept]


def _needs_float(node: ir.Node, peaks: dict[str, float], limit: float) -> bool:
    if node.domain or node.op_type in _ALWAYS_FLOAT or _feeds_subgraph(node):
        return True
    for index, value in enumerate((*node.inputs, *node.outputs)):
        if value is None or value.dtype != FLOAT:
            continue
        if (array := constant(value)) is None:
            peak = peaks.get(value.name or "", 0.0)
            if peak > limit or 0 < peak < _SMALLEST:
                return True
        elif _is_generic(node, index):
            finite = array[np.isfinite(array)]
            with np.errstate(over="ignore"):
                error = np.abs(finite.astype(np.float16) - finite).sum()
            if error > _CONSTANT_ERROR * np.abs(finite).sum():
                return True
    return False


def _feeds_subgraph(node: ir.Node) -> bool:
    return any(use.graph is not node.graph for value in node.outputs for use in value.consumers())


def _with_quantizers(kept: set[ir.Node]) -> set[ir.Node]:
    """Adds the nodes linked to `kept` by Q/DQ, since a Cast between them would prevent fusion."""
    pending = list(kept)
    while pending:
        node = pending.pop()
        linked = [producer(value, *_QUANTIZERS) for value in node.inputs]
        if node.op_type in _QUANTIZERS:
            linked += node.outputs[0].consumers()
        fresh = {other for other in linked if other is not None} - kept
        kept |= fresh
        pending += fresh
    return kept


def _is_generic(node: ir.Node, index: int) -> bool:
    """Whether this input follows the node's data type. Resize's scales are always FP32."""
    return (node.op_type, index) != ("Resize", 2)


def _as_type(emit: Emitter, value: ir.Value, dtype: ir.DataType, reader: ir.Node) -> ir.Value:
    if (array := constant(value)) is None:
        result = emit("Cast", value, to=int(dtype))
        result.dtype, result.shape = dtype, value.shape
        return result
    half = array.astype(np.float16)
    smallest = np.finfo(np.float16).smallest_subnormal
    return emit.const(np.maximum(half, smallest) if reader.op_type in _QUANTIZERS else half)


def _retype_outputs(node: ir.Node) -> None:
    if node.op_type == "Cast" and attribute(node, "to") == FLOAT:
        node.attributes["to"] = ir.AttrInt64("to", int(HALF))
    for value in node.outputs:
        if value.dtype != FLOAT:
            continue
        if value.is_graph_output():
            cast = Emitter(node).node("Cast", [None], to=int(FLOAT))
            readers = list(value.uses())
            redirect(value, cast.outputs[0])
            cast.replace_input_with(0, value)
            for reader, index in readers:
                reader.replace_input_with(index, value)
        value.type = ir.TensorType(HALF)
