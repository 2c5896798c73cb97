"""Lowers averages to MatMuls by constants, which run at full speed on channels-last data.

1. A linear Resize, or an AveragePool whose windows tile the feature map, becomes one small matrix
   per axis. On a small feature map, one matrix covers both axes.
2. A mean over tokens becomes one row of equal weights.

A feature map is left alone if a side is too long for a dense matrix to be faster.
"""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import unshaped
from hvexport.graph.edit import (
    Emitter,
    attribute,
    constant,
    nodes,
    operand,
    operands,
    producer,
    replace,
)
from hvexport.graph.shapes import BATCH, dims, known_dims, reshape
from hvexport.rewrites.exact.resize import axis_weights
from hvexport.runtime.tensor_spec import Array

_LONGEST_SIDE = 32
_LARGEST_SINGLE_PRODUCT = 1 << 20  # MACs that take about as long as starting a kernel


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
        if down.size * across.size * before[1] <= _LARGEST_SINGLE_PRODUCT:
            rows = reshape(emit, operands(node)[0], [*before[:2], before[2] * before[3]])
            value = reshape(emit, emit("MatMul", rows, np.kron(down, across).T), after)
        # The larger feature map is processed row by row, so each thread keeps its own rows.
        elif prod(after) > prod(before):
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
        source, scale, shift = _without_affines(operands(node)[0])
        rows = reshape(emit, source, [prod(sizes[:first]), count, inner])
        mean = emit("MatMul", np.full((1, count), scale / count), rows)
        mean = emit("Add", mean, shift) if shift else mean
        replace(node.outputs[0], reshape(emit, mean, known_dims(node.outputs[0])))
        changes += 1
    return changes


def _without_affines(value: ir.Value) -> tuple[ir.Value, float, float]:
    """Strips the scalar Muls and Adds that produce `value`. Returns the source, scale and shift.

    Applying them after the mean instead lets the originals fuse with their other consumer.
    """
    scale, shift = 1.0, 0.0
    while node := producer(unshaped(value), "Mul", "Add"):
        if (factor := constant(node.inputs[1])) is None or factor.ndim:
            break
        if node.op_type == "Mul":
            scale *= float(factor)
        else:
            shift += scale * float(factor)
        value = operands(node)[0]
    return value, scale, shift


def tiles_feature_map(pool: ir.Node) -> bool:
    """Whether a pool has known shapes and its windows cover each position exactly once."""
    before, after, kernel = (
        dims(pool.inputs[0]),
        dims(pool.outputs[0]),
        attribute(pool, "kernel_shape"),
    )
    if not before or not after or len(before) != 4 or any(attribute(pool, "pads", [])):
        return False
    adjacent = (
        attribute(pool, "strides", (1, 1)) == kernel and prod(attribute(pool, "dilations", [])) == 1
    )
    return bool(adjacent) and before[2:] == (after[2] * kernel[0], after[3] * kernel[1])


def _pool(node: ir.Node, sides: list[tuple[int, int]]) -> list[Array] | None:
    if not tiles_feature_map(node):
        return None
    return [np.eye(new).repeat(old // new, axis=1) * new / old for old, new in sides]


def _resize(model: ir.Model, node: ir.Node, sides: list[tuple[int, int]]) -> list[Array] | None:
    if attribute(node, "mode") != "linear" or any(new % old for old, new in sides):
        return None
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    return [axis_weights(model, node, old, new, None) for old, new in sides]
