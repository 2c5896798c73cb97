"""Elementwise work goes directly behind the kernel that makes its input, to become part of it.

1. Reshape, Transpose, Gather or MaxPool -> quantizer    the quantizer first, and 8-bit data moves
2. Conv -> Transpose -> activation, scale or shift       the Transpose last
"""

import onnx_ir as ir

from hvexport.graph.edit import (
    Emitter,
    attribute,
    attributes,
    constant,
    nodes,
    operands,
    producer,
    replace,
    sole_consumer,
)
from hvexport.graph.moves import chain_from
from hvexport.graph.ops import ACTIVATIONS, silu_of
from hvexport.graph.shapes import known_dims

_KEEP_LEVELS = ("Reshape", "Transpose", "Gather", "MaxPool")


def quantize_early(model: ir.Model) -> int:
    """For Q/DQ pairs with one scale, which commute with whatever only selects elements."""
    moved = 0
    for transpose in nodes(model.graph, "Transpose"):
        _give_each_reader_its_own(transpose)
    for quantize in nodes(model.graph, "QuantizeLinear"):
        dequantize = sole_consumer(quantize.outputs[0], "DequantizeLinear")
        first, value = None, operands(quantize)[0]
        while (node := producer(value, *_KEEP_LEVELS)) and sole_consumer(value):
            if len(node.outputs) > 1:
                break
            first, value = node, operands(node)[0]
        if first is None or dequantize is None:
            continue
        emit, levels = Emitter(first), quantize.inputs[1:]
        first.replace_input_with(
            0, emit("DequantizeLinear", emit("QuantizeLinear", value, *levels), *levels)
        )
        replace(dequantize.outputs[0], operands(quantize)[0])
        moved += 1
    return moved


def _give_each_reader_its_own(transpose: ir.Node) -> None:
    """A map that several convolutions read is transposed for free only if each has it alone."""
    source, uses = operands(transpose)[0], list(transpose.outputs[0].uses())
    if tuple(attribute(transpose, "perm", ())) == (0, 3, 1, 2):
        for reader, index in uses[1:]:
            emit = Emitter(transpose)
            reader.replace_input_with(index, emit("Transpose", source, **attributes(transpose)))


def finish_before_transposing(model: ir.Model) -> int:
    moved = 0
    for conv in nodes(model.graph, "Conv"):
        result = conv.outputs[0]
        while True:
            chain, tokens = chain_from(result)
            if not chain or not _to_tokens(chain):
                break
            if (found := _next_step(chain[0], tokens)) is None:
                break
            last, result = found
            chain[0].replace_input_with(0, result)
            replace(last.outputs[0], tokens)
            moved += 1
    return moved


def _to_tokens(chain: list[ir.Node]) -> bool:
    """Whether `chain` only makes a map channels-last, and keeps its channels the last axis."""
    first, *rest = chain
    channels = known_dims(first.outputs[0])[-1]
    return tuple(attribute(first, "perm", ())) == (0, 2, 3, 1) and all(
        node.op_type == "Reshape" and known_dims(node.outputs[0])[-1] == channels for node in rest
    )


def _next_step(transpose: ir.Node, tokens: ir.Value) -> tuple[ir.Node, ir.Value] | None:
    """The elementwise operator on `tokens`, and its result when applied before `transpose`."""
    emit, source = Emitter(transpose), operands(transpose)[0]
    if last := silu_of(tokens):
        return last, emit("Mul", source, emit("Sigmoid", source))
    if last := sole_consumer(tokens, *ACTIVATIONS):
        return last, emit(last.op_type, source, *last.inputs[1:], **attributes(last))
    last = sole_consumer(tokens, "Mul", "Add")
    array = constant(last.inputs[1]) if last else None
    if last is None or array is None or array.ndim > 1:
        return None
    return last, emit(last.op_type, source, array.reshape(-1, 1, 1))
