"""Writes out the sigmoids after the last layer, for when small scores are too inaccurate.

    Sigmoid(x)    ->    1 / (1 + Exp(-x))

ONNX Runtime's Sigmoid has a fixed absolute error, which is 0.03% of a score of 1e-4. A detector's
scores are mostly that small. This form is slower, so it is used only if needed.
"""

import onnx_ir as ir

from hvexport.graph.edit import Emitter, operands, replace

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def expand_final_sigmoids(model: ir.Model) -> int:
    changes = 0
    feeds_a_layer: set[ir.Node] = set()
    for node in reversed(list(model.graph)):
        if node.op_type in _LAYERS or feeds_a_layer.intersection(node.successors()):
            feeds_a_layer.add(node)
        elif node.op_type == "Sigmoid" and node.outputs[0].dtype == ir.DataType.FLOAT:
            emit, (x,) = Emitter(node), operands(node)
            denominator = emit("Add", emit("Exp", emit("Neg", x)), 1.0)
            replace(node.outputs[0], emit("Reciprocal", denominator))
            changes += 1
    return changes
