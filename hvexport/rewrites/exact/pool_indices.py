"""Builds MaxPool's indices and MaxUnpool, which TensorRT lacks, from Gather and ScatterElements.

ONNX's indices refer to the whole flattened tensor, batch and channels included. Feature maps of
unknown size and column-major indices are left alone.
"""

import math

import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, nodes, operands, replace
from hvexport.rewrites.exact import axes
from hvexport.rewrites.exact.pools import windows_of


def decompose_indices(model: ir.Model) -> int:
    pools = sum(_pool(node) for node in nodes(model.graph, "MaxPool"))
    return pools + sum(_unpool(node) for node in nodes(model.graph, "MaxUnpool"))


def _pool(node: ir.Node) -> bool:
    if not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return False
    emit, x = Emitter(node), operands(node)[0]
    sizes, windows = axes.static_sizes(x, 2), windows_of(node)
    if sizes is None or windows is None or attribute(node, "storage_order"):
        return False
    tables = [
        axes.clamped(*axes.window_table(size, w.count, w.kernel, w.stride, w.before, w.dilation))
        for size, w in zip(sizes, windows, strict=True)
    ]
    maxima, positions = axes.window_argmax(emit, x, emit.const(sizes), tables)
    starts = emit("Range", 0, emit("Size", x), math.prod(sizes))
    starts = emit(
        "Reshape", starts, emit("Concat", emit("Shape", x, end=2), [1] * len(sizes), axis=0)
    )
    indices = emit("Add", positions, starts)
    replace(node.outputs[0], maxima)
    replace(node.outputs[1], indices)
    return True


def _unpool(node: ir.Node) -> bool:
    emit, (x, indices, *given) = Emitter(node), operands(node)
    sizes = axes.static_sizes(node.outputs[0], 2)
    if given:
        shape = given[0]
    elif sizes is not None:
        shape = emit("Concat", emit("Shape", x, end=2), sizes, axis=0)
    else:
        return False
    zeros = emit("Expand", emit("CastLike", 0.0, x), emit("ReduceProd", shape))
    flat = (emit("Reshape", value, [-1]) for value in (indices, x))
    replace(node.outputs[0], emit("Reshape", emit("ScatterElements", zeros, *flat), shape))
    return True
