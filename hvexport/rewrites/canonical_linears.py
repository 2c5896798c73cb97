"""Canonicalizes every Linear to a MatMul by a 2-D weight, followed by an Add.

1. Gemm(x, W, b)                  ->  Add(MatMul(x, W'), b)
2. MatMul(x, W of (1, 1, K, N))   ->  MatMul(x, W of (K, N)), which is otherwise run row by row
3. Einsum of two operands         ->  transposes and a MatMul

An Einsum that takes a diagonal, or sums over an axis that only one operand has, is left alone.
"""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import KEY, Emitter, attribute, constant, nodes, operand, operands, replace
from hvexport.graph.layers import name_layers, set_constant
from hvexport.graph.shapes import dims, known_dims, reshape


def canonicalize_linears(model: ir.Model) -> int:
    handlers = {"Gemm": _gemm, "MatMul": _broadcast_weight, "Einsum": _einsum}
    changes = sum(handlers[node.op_type](node) for node in nodes(model.graph, *handlers))
    name_layers(model.graph)
    return changes


def _gemm(node: ir.Node) -> bool:
    weight, bias = constant(node.inputs[1]), constant(operand(node, 2))
    if weight is None or attribute(node, "transA", 0) or (operand(node, 2) and bias is None):
        return False
    emit = Emitter(node)
    weight = weight.T if attribute(node, "transB", 0) else weight
    result = emit("MatMul", node.inputs[0], weight * attribute(node, "alpha", 1.0))
    if bias is not None:
        result = emit("Add", result, bias * attribute(node, "beta", 1.0))
    replace(node.outputs[0], result)
    return True


def _broadcast_weight(node: ir.Node) -> bool:
    weight, source = constant(node.inputs[1]), operands(node)[0]
    if weight is None or source.shape is None or not 2 < weight.ndim <= len(source.shape):
        return False
    if prod(weight.shape[:-2]) > 1:
        return False
    set_constant(node, 1, weight.reshape(weight.shape[-2:]))
    return True


def _einsum(node: ir.Node) -> bool:
    terms, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    values = operands(node)
    if not arrow or len(values) != 2 or any(dims(value) is None for value in values):
        return False
    (left, right), sizes = terms.split(","), dict[str, int]()
    spare = "".join(letter for letter in "ZYXWVUTSRQPONM" if letter not in terms)
    extra = len(known_dims(node.outputs[0])) - len(result.replace("...", ""))
    left, right, result = (term.replace("...", spare[:extra]) for term in (left, right, result))
    for term, value in zip((left, right), values, strict=True):
        if not len(term) == len(set(term)) == len(known_dims(value)):
            return False
        for letter, size in zip(term, known_dims(value), strict=True):
            if sizes.setdefault(letter, size) != size:
                return False
    if not set(left) ^ set(right) <= set(result):
        return False
    if constant(values[0]) is not None:
        left, right, values = right, left, values[::-1]
    batch = [letter for letter in result if letter in left and letter in right]
    rows = [letter for letter in left if letter not in right]
    columns = [letter for letter in right if letter not in left]
    summed = [letter for letter in left if letter not in result]
    emit = Emitter(node)

    def matrix(value: ir.Value, term: str, down: list[str], across: list[str]) -> ir.Value:
        perm = [term.index(letter) for letter in batch + down + across]
        groups = [*([letter] for letter in batch), down, across]
        shape = [prod(sizes[letter] for letter in group) for group in groups]
        if (array := constant(value)) is not None:
            return emit.const(np.transpose(array, perm).reshape(shape))
        return reshape(emit, emit("Transpose", value, perm=perm), shape)

    product = emit.node(
        "MatMul", [matrix(values[0], left, rows, summed), matrix(values[1], right, summed, columns)]
    )
    if values[1].is_initializer():
        product.metadata_props[KEY] = values[1].name or ""
    order = batch + rows + columns
    unfolded = reshape(emit, product.outputs[0], [sizes[letter] for letter in order])
    replace(node.outputs[0], emit("Transpose", unfolded, perm=[order.index(c) for c in result]))
    return True
