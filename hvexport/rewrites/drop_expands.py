"""Removes an Expand whose consumer broadcasts anyway.

    x / Expand(norm, x.shape)    ->    x / norm

The Expand stays if the other operands would not broadcast the result to its full shape.
"""

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import nodes, operands, prune
from hvexport.graph.ops import BROADCASTING
from hvexport.graph.shapes import dims


def drop_expands(model: ir.Model) -> int:
    dropped = 0
    for expand in nodes(model.graph, "Expand"):
        source = operands(expand)[0]
        for reader, index in list(expand.outputs[0].uses()):
            if reader.domain or reader.op_type not in BROADCASTING:
                continue
            shapes = [dims(source if i == index else v) for i, v in enumerate(reader.inputs)]
            known = [shape for shape in shapes if shape is not None]
            if known == shapes and np.broadcast_shapes(*known) == dims(reader.outputs[0]):
                reader.replace_input_with(index, source)
                dropped += 1
        prune(expand)
    return dropped
