"""Replaces dynamically sized zeros concatenated to both ends of a tensor with a Pad.

    Concat(ConstantOfShape(a), x, ConstantOfShape(b))    ->    Pad(x)

OpenVINO may concatenate in place, and then skip writing zeros whose size has not changed since the
last run, which leaves stale values in the output. Zeros of a static size have already been folded
into constants, and are left alone.
"""

import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, nodes, operands, producer, replace


def pad_zero_borders(model: ir.Model) -> int:
    changes = 0
    for node in (node for graph in list(model.graphs()) for node in nodes(graph, "Concat")):
        if len(node.inputs) != 3:
            continue
        before, x, after = operands(node)
        shapes = [shape for end in (before, after) if (shape := _shape_of_zeros(end))]
        if len(shapes) == 2:
            emit, axis = Emitter(node, model.graph), [attribute(node, "axis")]
            pads = emit("Concat", *(emit("Gather", shape, axis) for shape in shapes), axis=0)
            replace(node.outputs[0], emit("Pad", x, pads, None, axis))
            changes += 1
    return changes


def _shape_of_zeros(value: ir.Value) -> ir.Value | None:
    if (node := producer(value, "ConstantOfShape")) is None:
        return None
    fill = attribute(node, "value")
    return operands(node)[0] if fill is None or not fill.numpy().any() else None
