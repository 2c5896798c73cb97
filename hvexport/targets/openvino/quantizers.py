"""Moves each quantizer to where OpenVINO runs it fastest.

1. Reshape, Transpose, Gather or MaxPool -> quantizer    the quantizer first, so 8-bit data moves
2. quantizer -> Transpose                                quantizer -> Gather
3. float Linear -> quantizer                             a Reshape between them
"""

from math import prod

import onnx_ir as ir

from hvexport.graph.data_movement import is_data_movement
from hvexport.graph.edit import (
    Emitter,
    attribute,
    constant,
    nodes,
    operands,
    producer,
    quantize_and_back,
    replace,
    sole_consumer,
)
from hvexport.graph.layers import Layer, averages_rows
from hvexport.graph.ops import ACTIVATIONS
from hvexport.graph.shapes import dims, reshape
from hvexport.rewrites.merge_into_gathers import as_gather

_KEEP_LEVELS = ("Reshape", "Transpose", "Gather", "MaxPool")


def quantize_early(model: ir.Model) -> int:
    """Hoists per-tensor Q/DQ pairs above ops that only select elements, with which they commute."""
    moved = 0
    for quantize in nodes(model.graph, "QuantizeLinear"):
        dequantize = sole_consumer(quantize.outputs[0], "DequantizeLinear")
        first, value = None, operands(quantize)[0]
        while (node := producer(value, *_KEEP_LEVELS)) and sole_consumer(value):
            if len(node.outputs) > 1 or _ends_attention(node):
                break
            first, value = node, operands(node)[0]
        if first is None or dequantize is None:
            continue
        emit, levels = Emitter(first), quantize.inputs[1:]
        first.replace_input_with(0, quantize_and_back(emit, value, levels))
        replace(dequantize.outputs[0], operands(quantize)[0])
        moved += 1
    return moved


def _ends_attention(node: ir.Node) -> bool:
    """Fused attention merges its heads at no cost, unless a quantizer directly follows it."""
    transpose = producer(node.inputs[0], "Transpose") if node.op_type == "Reshape" else node
    product = transpose and producer(transpose.inputs[0], "MatMul")
    if transpose is None or product is None or not averages_rows(product):
        return False
    return tuple(attribute(transpose, "perm", ())) == (0, 2, 1, 3)


def gather_bytes(model: ir.Model) -> int:
    """On 8-bit data a Gather is several times as fast as a Transpose."""
    return sum(
        as_gather([node])
        for node in nodes(model.graph, "Transpose")
        if is_data_movement(node) and _is_quantized(operands(node)[0])
    )


def _is_quantized(value: ir.Value) -> bool:
    while node := producer(value, *_KEEP_LEVELS):
        value = operands(node)[0]
    return producer(value, "DequantizeLinear") is not None


def separate_from_float_layers(model: ir.Model) -> int:
    """Keeps a quantizer from fusing into a float Linear.

    When fused, the quantizer's last step runs in a slow reference kernel.
    """
    separated = 0
    for quantize in nodes(model.graph, "QuantizeLinear"):
        source, levels = operands(quantize)[0], quantize.inputs[1:]
        dequantize = sole_consumer(quantize.outputs[0], "DequantizeLinear")
        if dequantize and _ends_float_linear(source) and len(sizes := dims(source) or ()) > 2:
            emit = Emitter(quantize)
            rows = reshape(emit, source, [prod(sizes[:-1]), sizes[-1]])
            rows = quantize_and_back(emit, rows, levels)
            replace(dequantize.outputs[0], reshape(emit, rows, sizes))
            separated += 1
    return separated


def _ends_float_linear(value: ir.Value) -> bool:
    while node := producer(value, "Mul", "Add", *ACTIVATIONS):
        value, *others = operands(node)
        if any(constant(v) is None and not producer(v, "Sigmoid") for v in others):
            return False
    return Layer.at(producer(value, "MatMul")) is not None
