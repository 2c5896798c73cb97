"""Cheaper forms of LayerNormalization."""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, constant, nodes, operands, replace
from hvexport.graph.shapes import dims, reshape


def whole_map_norms_by_instance(model: ir.Model) -> int:
    """A norm over a whole map, as GroupNorm is, reads no map-sized scale as an instance norm."""
    changes = 0
    for node in nodes(model.graph, "LayerNormalization"):
        source, scale, *bias = operands(node)
        sizes, ones = dims(source), constant(scale)
        if not sizes or ones is None or ones.ndim < 2 or bias or (ones != 1).any():
            continue
        emit = Emitter(node)
        normalised = emit(
            "InstanceNormalization",
            reshape(emit, source, [prod(sizes) // ones.size, 1, ones.size]),
            np.ones(1),
            np.zeros(1),
            epsilon=attribute(node, "epsilon", 1e-5),
        )
        replace(node.outputs[0], reshape(emit, normalised, sizes))
        changes += 1
    return changes
