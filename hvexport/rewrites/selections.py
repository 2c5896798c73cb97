"""A Where whose condition is a constant that is true everywhere becomes the value it selects.

Attention guards against rows that are wholly masked. A position bias or a window mask has none,
and the guard would only keep runtimes from fusing the attention.
"""

import onnx_ir as ir

from hvexport.graph.edit import constant, nodes, operands, replace
from hvexport.graph.shapes import dims


def drop_settled_selections(model: ir.Model) -> None:
    for node in nodes(model.graph, "Where"):
        condition, chosen, _ = operands(node)
        truth, sizes = constant(condition), dims(node.outputs[0])
        if truth is not None and truth.all() and sizes is not None and dims(chosen) == sizes:
            replace(node.outputs[0], chosen)
