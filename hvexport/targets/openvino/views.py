"""Avoids the copy that OpenVINO makes when two consumers might both reuse a tensor's memory.

1. x -> Reshape, x -> Reshape        x -> Reshape -> Reshape
2. Reshape(x) + y, x read again      y + Reshape(x), as a sum is written over its first operand
"""

from itertools import pairwise

import onnx_ir as ir

from hvexport.graph.data_movement import readers, unshaped
from hvexport.graph.edit import constant, nodes, operands
from hvexport.graph.shapes import dims


def chain_reshapes(model: ir.Model) -> int:
    chained = 0
    for value in [value for node in model.graph for value in node.outputs]:
        views = [node for node, index in value.uses() if index == 0 and _is_constant_reshape(node)]
        # Put the rank-3 (token) Reshape first: OpenVINO eliminates a convolution's Transpose only
        # before that one.
        views.sort(key=lambda node: len(node.outputs[0].shape or ()) != 3)
        for first, second in pairwise(views):
            second.replace_input_with(0, first.outputs[0])
            chained += 1
    model.graph.sort()
    return chained


def _is_constant_reshape(node: ir.Node) -> bool:
    """Whether the target shape is constant and has no 0, which would copy an input dimension."""
    sizes = constant(node.inputs[1]) if node.op_type == "Reshape" else None
    return sizes is not None and bool(sizes.all())


def overwrite_private_operands(model: ir.Model) -> int:
    swapped = 0
    for node in nodes(model.graph, "Add", "Mul"):
        first, second = operands(node)
        if dims(first) == dims(second) and _is_shared_view(first) and not _is_shared_view(second):
            node.replace_input_with(0, second)
            node.replace_input_with(1, first)
            swapped += 1
    return swapped


def _is_shared_view(value: ir.Value) -> bool:
    return unshaped(value) is not value and len(readers(unshaped(value)) or ()) > 1
