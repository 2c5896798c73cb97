"""Puts the Transposes around convolutions into the only pattern that OpenVINO eliminates.

1. Transpose -> several readers                      a Transpose for each
2. NCHW -> tokens -> NCHW                            the original tensor
3. Conv -> Transpose -> activation, Mul or Add       the Transpose last, so that the rest is fused
"""

import onnx_ir as ir

from hvexport.graph.data_movement import chain_from, unshaped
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
from hvexport.graph.ops import ACTIVATIONS, silu_of
from hvexport.graph.shapes import dims, known_dims


def separate_transposes(model: ir.Model) -> None:
    for transpose in nodes(model.graph, "Transpose"):
        perm, uses = tuple(attribute(transpose, "perm", ())), list(transpose.outputs[0].uses())
        before = producer(unshaped(operands(transpose)[0]), "Transpose")
        if perm == (0, 3, 1, 2) and before and _undoes(transpose, before):
            replace(transpose.outputs[0], operands(before)[0])
        elif perm == (0, 3, 1, 2):
            for reader, index in uses[1:]:
                own = Emitter(transpose)("Transpose", transpose.inputs[0], perm=perm)
                reader.replace_input_with(index, own)


def _undoes(to_nchw: ir.Node, before: ir.Node) -> bool:
    sizes = dims(to_nchw.outputs[0])
    same = sizes is not None and sizes == dims(before.inputs[0])
    return same and tuple(attribute(before, "perm", ())) == (0, 2, 3, 1)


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
    """Whether `chain` only converts NCHW to channels-last, and keeps channels as the last axis."""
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
