"""Decomposes circular and negative padding, which some targets lack, into Slice and Concat.

Left alone: any other Pad, non-constant amounts, and circular padding longer than the axis.
"""

import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, constant, nodes, operand, operands, replace
from hvexport.rewrites.exact.axes import wrap


def decompose_pads(model: ir.Model) -> int:
    return sum(_decompose(node) for node in nodes(model.graph, "Pad"))


def _decompose(node: ir.Node) -> bool:
    x, mode = operands(node)[0], attribute(node, "mode", "constant")
    pads = constant(operand(node, 1))
    if pads is None or operand(node, 3) is not None or x.shape is None:
        return False
    if mode != "wrap" and (mode != "constant" or pads.min() >= 0):
        return False
    sides = pads.reshape(2, -1).T.tolist()
    limits = zip(x.shape, sides, strict=True)
    if mode == "wrap" and any(isinstance(size, int) and max(s) > size for size, s in limits):
        return False
    emit = Emitter(node)
    if mode == "constant":
        if pads.max() > 0:
            x = emit("Pad", x, pads.clip(0), *operands(node)[2:], mode=mode)
        sides = pads.clip(max=0).reshape(2, -1).T.tolist()
    for axis, (before, after) in enumerate(sides):
        x = wrap(emit, x, axis, before, after)
    replace(node.outputs[0], x)
    return True
