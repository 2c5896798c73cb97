"""Lowers a MaxPool whose windows tile the feature map to ReduceMax, which works in any layout."""

import onnx_ir as ir

from hvexport.graph.edit import Emitter, nodes, operands, replace
from hvexport.graph.shapes import known_dims, reshape
from hvexport.targets.passes.averages import tiles_feature_map


def max_pool_by_reduction(model: ir.Model) -> int:
    changes = 0
    for node in nodes(model.graph, "MaxPool"):
        if len(node.outputs) > 1 or not tiles_feature_map(node):
            continue
        emit, value = Emitter(node), operands(node)[0]
        (*lead, height, width), (*_, rows, columns) = map(known_dims, (value, node.outputs[0]))
        # One axis at a time: runtimes vectorise a reduction over a single middle axis.
        value = reshape(emit, value, [*lead, rows, height // rows, width])
        value = emit("ReduceMax", value, [3], keepdims=0)
        value = reshape(emit, value, [*lead, rows, columns, width // columns])
        replace(node.outputs[0], emit("ReduceMax", value, [4], keepdims=0))
        changes += 1
    return changes
