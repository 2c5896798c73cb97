"""Rewrites GroupNorm into patterns that every target computes correctly.

1. With one group, it becomes a LayerNormalization over all axes but the batch, with no Reshape.
   Exporters write it as Reshape, InstanceNormalization, Reshape, or as GroupNormalization.
2. A GroupNormalization with more groups becomes Reshape, InstanceNormalization, Reshape.
3. That three-node pattern with more than one group is left alone.
"""

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import (
    Emitter,
    attribute,
    constant,
    nodes,
    operands,
    producer,
    replace,
    sole_consumer,
)
from hvexport.rewrites.exact.axes import static_sizes

Ones = dict[tuple[int, ...], ir.Value]


def decompose_group_norms(model: ir.Model) -> int:
    ones: Ones = {}  # each scale is as large as a feature map, so equal shapes share one
    native = sum(_native(node, ones) for node in nodes(model.graph, "GroupNormalization"))
    return native + sum(_reshaped(n, ones) for n in nodes(model.graph, "InstanceNormalization"))


def _feature_map_norm(emit: Emitter, x: ir.Value, epsilon: float, ones: Ones) -> ir.Value:
    sizes = static_sizes(x, 1)
    if sizes is None:
        scale = emit("Expand", 1.0, emit("Shape", x, start=1))
    elif (scale := ones.get(tuple(sizes))) is None:  # type: ignore[assignment]
        scale = ones[tuple(sizes)] = emit.const(np.ones(sizes))
    return emit("LayerNormalization", x, scale, axis=1, epsilon=epsilon)


def _native(node: ir.Node, ones: Ones) -> bool:
    x, scale, bias = operands(node)
    if x.shape is None or x.dtype != ir.DataType.FLOAT:
        return False
    emit, groups = Emitter(node), attribute(node, "num_groups")
    epsilon, channel_shape = attribute(node, "epsilon", 1e-5), [-1, *[1] * (len(x.shape) - 2)]
    if groups == 1:
        y = _feature_map_norm(emit, x, epsilon, ones)
    else:
        y = emit("Reshape", x, [0, groups, -1])
        y = emit("InstanceNormalization", y, np.ones(groups), np.zeros(groups), epsilon=epsilon)
        y = emit("Reshape", y, emit("Shape", x))
    y = emit("Mul", y, emit("Reshape", scale, channel_shape))
    replace(node.outputs[0], emit("Add", y, emit("Reshape", bias, channel_shape)))
    return True


def _reshaped(node: ir.Node, ones: Ones) -> bool:
    grouped, scale, bias = operands(node)
    before, after = producer(grouped, "Reshape"), sole_consumer(node.outputs[0], "Reshape")
    scale_array, bias_array = constant(scale), constant(bias)
    if before is None or after is None or scale_array is None or bias_array is None:
        return False
    x = operands(before)[0]
    if scale_array.tolist() != [1] or bias_array.tolist() != [0] or x.dtype != ir.DataType.FLOAT:
        return False
    if x.shape is None or grouped.shape is None or len(x.shape) < 2:
        return False
    target = constant(operands(before)[1])
    if x.shape[0] != grouped.shape[0] and (target is None or target[0] != 0):
        return False
    emit = Emitter(after)
    y = _feature_map_norm(emit, x, attribute(node, "epsilon", 1e-5), ones)
    if after.outputs[0].shape != x.shape:
        y = emit("Reshape", y, operands(after)[1])
    replace(after.outputs[0], y)
    return True
