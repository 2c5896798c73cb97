"""A LayerNorm with no scale or bias is an instance norm of each row, which has a leaner kernel."""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, constant, nodes, operands, replace
from hvexport.graph.shapes import dims, reshape


def norms_by_instance(model: ir.Model, rows_too: bool) -> int:
    """Without `rows_too`, only norms over a whole map, which would read a map-sized scale."""
    changes = 0
    for node in nodes(model.graph, "LayerNormalization"):
        source, scale, *bias = operands(node)
        sizes, ones = dims(source), constant(scale)
        if not sizes or ones is None or bias or (ones != 1).any() or len(node.outputs) > 1:
            continue
        width = prod(sizes[attribute(node, "axis", -1) :])
        if rows_too or ones.ndim > 1:
            emit = Emitter(node)
            normalised = emit(
                "InstanceNormalization",
                reshape(emit, source, [prod(sizes) // width, 1, width]),
                np.ones(1),
                np.zeros(1),
                epsilon=attribute(node, "epsilon", 1e-5),
            )
            replace(node.outputs[0], reshape(emit, normalised, sizes))
            changes += 1
    return changes
