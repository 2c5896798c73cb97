"""Lowers LayerNorm to a per-row InstanceNormalization, a faster kernel, plus a Mul and an Add."""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, constant, nodes, operands, replace
from hvexport.graph.shapes import dims, reshape

# On wider rows, the separate Mul and Add cost more than the faster kernel saves.
_WIDEST_WITH_AFFINE = 32


def norms_by_instance(model: ir.Model, rows_too: bool) -> int:
    """Without `rows_too`, lowers only the norms whose scale is as large as a feature map."""
    changes = 0
    for node in nodes(model.graph, "LayerNormalization"):
        sizes, affine = dims(node.inputs[0]), [constant(v) for v in operands(node)[1:]]
        arrays = [array for array in affine if array is not None]
        if not sizes or len(arrays) < len(affine) or len(node.outputs) > 1:
            continue
        source, width = operands(node)[0], prod(sizes[attribute(node, "axis", -1) :])
        steps = [
            (op_type, array)
            for op_type, array, neutral in zip(("Mul", "Add"), arrays, (1, 0), strict=False)
            if (array != neutral).any()
        ]
        is_faster = width <= _WIDEST_WITH_AFFINE or not steps
        if is_faster and (rows_too or arrays[0].ndim > 1):
            emit = Emitter(node)
            normalised = emit(
                "InstanceNormalization",
                reshape(emit, source, [prod(sizes) // width, 1, width]),
                np.ones(1),
                np.zeros(1),
                epsilon=attribute(node, "epsilon", 1e-5),
            )
            result = reshape(emit, normalised, sizes)
            for op_type, array in steps:
                result = emit(op_type, result, array)
            replace(node.outputs[0], result)
            changes += 1
    return changes
