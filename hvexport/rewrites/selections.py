"""Replaces a Where whose condition is a constant, true everywhere, with the value it selects.

Exported attention uses a Where to guard against fully masked rows. A position bias or a window mask
has no such rows, so the guard would only keep runtimes from fusing the attention.
"""

import onnx_ir as ir

from hvexport.graph.edit import constant, nodes, operands, replace
from hvexport.graph.shapes import dims


def drop_constant_wheres(model: ir.Model) -> None:
    for node in nodes(model.graph, "Where"):
        condition, chosen, _ = operands(node)
        truth, sizes = constant(condition), dims(node.outputs[0])
        if truth is not None and truth.all() and sizes is not None and dims(chosen) == sizes:
            replace(node.outputs[0], chosen)
