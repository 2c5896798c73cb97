"""Averages as products with constant matrices, which run on channels-last data at full speed.

1. A linear Resize, and an AveragePool whose windows tile the map: one small matrix an axis.
2. A mean over tokens: one row of equal weights.

Maps with a side too long for a dense matrix to pay are left alone.
"""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Array, Emitter, attribute, constant, nodes, operand, replace
from hvexport.graph.shapes import BATCH, dims, known_dims, reshape
from hvexport.rewrites.exact.resize import axis_weights

_LONGEST_SIDE = 32


def resample_by_matrices(model: ir.Model) -> int:
    changes = 0
    for node in nodes(model.graph, "Resize", "AveragePool"):
        before, after = dims(node.inputs[0]), dims(node.outputs[0])
        if not before or not after or len(before) != 4 or before[:2] != after[:2]:
            continue
        sides = list(zip(before[2:], after[2:], strict=True))
        if max(map(min, sides)) > _LONGEST_SIDE:
            continue
        matrices = (
            _pool(node, sides) if node.op_type == "AveragePool" else _resize(model, node, sides)
        )
        if matrices is None:
            continue
        emit, (down, across), value = Emitter(node), matrices, node.inputs[0]
        # The larger map is worked on row by row, so each thread keeps the rows that it has.
        if prod(after) > prod(before):
            value = emit("MatMul", emit("MatMul", down, value), across.T)
        else:
            value = emit("MatMul", down, emit("MatMul", value, across.T))
        replace(node.outputs[0], value)
        changes += 1
    return changes


def mean_by_matrix(model: ir.Model) -> int:
    changes = 0
    for node in nodes(model.graph, "ReduceMean"):
        sizes, axes = dims(node.inputs[0]), constant(operand(node, 1))
        if not sizes or axes is None or not axes.size or dims(node.outputs[0]) is None:
            continue
        first, last = min(axes % len(sizes)), max(axes % len(sizes))
        count, inner = prod(sizes[first : last + 1]), prod(sizes[last + 1 :])
        if last - first >= axes.size or inner == 1 or count % BATCH == 0:
            continue
        emit = Emitter(node)
        rows = reshape(emit, node.inputs[0], [prod(sizes[:first]), count, inner])  # type: ignore[arg-type]
        mean = emit("MatMul", np.full((1, count), 1 / count), rows)
        replace(node.outputs[0], reshape(emit, mean, known_dims(node.outputs[0])))
        changes += 1
    return changes


def tiles_map(pool: ir.Node) -> bool:
    """Whether the windows of a pool on known maps cover each position exactly once."""
    before, after, kernel = (
        dims(pool.inputs[0]),
        dims(pool.outputs[0]),
        attribute(pool, "kernel_shape"),
    )
    if not before or not after or len(before) != 4 or any(attribute(pool, "pads", [])):
        return False
    plain = (
        attribute(pool, "strides", (1, 1)) == kernel and prod(attribute(pool, "dilations", [])) == 1
    )
    return bool(plain) and before[2:] == (after[2] * kernel[0], after[3] * kernel[1])


def _pool(node: ir.Node, sides: list[tuple[int, int]]) -> list[Array] | None:
    if not tiles_map(node):
        return None
    return [np.eye(new).repeat(old // new, axis=1) * new / old for old, new in sides]


def _resize(model: ir.Model, node: ir.Node, sides: list[tuple[int, int]]) -> list[Array] | None:
    if attribute(node, "mode") != "linear" or any(new % old for old, new in sides):
        return None
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    return [axis_weights(model, node, old, new, None) for old, new in sides]
