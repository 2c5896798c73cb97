"""Lowers the operators on feature maps that lie between layers on tokens.

TensorRT fuses an activation into the convolution or Linear before it, but not across a Transpose.

1. A pool whose windows tile the feature map becomes a reduction, which fuses with its neighbours.
2. A bilinear upsampling becomes a weighted sum of four Gathers, which does so too.
3. An activation moves in front of the Transpose that follows a convolution.
4. A Linear whose activation feeds a convolution becomes a 1x1 convolution.
"""

from collections.abc import Container
from functools import partial, reduce
from itertools import product
from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import chain_from
from hvexport.graph.edit import (
    KEY,
    Emitter,
    attribute,
    attributes,
    constant,
    nodes,
    operand,
    operands,
    producer,
    replace,
    sole_consumer,
)
from hvexport.graph.layers import layers
from hvexport.graph.ops import ACTIVATIONS, silu_of
from hvexport.graph.shapes import dims, known_dims, reshape
from hvexport.rewrites.exact.resize import axis_weights
from hvexport.runtime.tensor_spec import Array
from hvexport.targets.passes.averages import tiles_feature_map

_TO_NCHW = (0, 3, 1, 2)
_LARGEST_WINDOW = 64
_MOST_PIXELS = 128 * 128  # each needs four indices and four weights


def pool_by_reduction(model: ir.Model) -> int:
    changes = 0
    for pool in nodes(model.graph, "AveragePool", "MaxPool"):
        kernel, transpose = attribute(pool, "kernel_shape"), producer(pool.inputs[0], "Transpose")
        if len(pool.outputs) > 1 or not tiles_feature_map(pool) or prod(kernel) > _LARGEST_WINDOW:
            continue
        if transpose is None or not _permutes(transpose, _TO_NCHW):
            continue
        emit, (batch, channels, height, width) = Emitter(pool), known_dims(pool.outputs[0])
        sizes = [batch, height, kernel[0], width, kernel[1], channels]
        op_type = "ReduceMax" if pool.op_type == "MaxPool" else "ReduceMean"
        reduced = emit(op_type, reshape(emit, operands(transpose)[0], sizes), [2, 4], keepdims=0)
        replace(pool.outputs[0], emit("Transpose", reduced, perm=list(_TO_NCHW)))
        changes += 1
    return changes


def upsample_by_gathers(model: ir.Model) -> int:
    changes = 0
    for node in nodes(model.graph, "Resize"):
        before, after = dims(node.inputs[0]), dims(node.outputs[0])
        transpose = producer(node.inputs[0], "Transpose")
        if not before or not after or transpose is None or not _permutes(transpose, _TO_NCHW):
            continue
        sides = list(zip(before[2:], after[2:], strict=True))
        if before[:2] != after[:2] or prod(after[2:]) > _MOST_PIXELS:
            continue
        if not _is_plain_bilinear(node) or any(new % old for old, new in sides):
            continue
        matrices = [axis_weights(model, node, old, new, None) for old, new in sides]
        emit, (batch, channels, height, width) = Emitter(node), after
        pixels = reshape(emit, operands(transpose)[0], [batch, prod(before[2:]), channels])
        terms = []
        for (rows, down), (columns, across) in product(*map(_two_taps, matrices)):
            taken = emit("Gather", pixels, (rows[:, None] * before[3] + columns).ravel(), axis=1)
            terms.append(emit("Mul", taken, np.outer(down, across).reshape(-1, 1)))
        total = reshape(emit, reduce(partial(emit, "Add"), terms), [batch, height, width, channels])
        replace(node.outputs[0], emit("Transpose", total, perm=list(_TO_NCHW)))
        changes += 1
    return changes


def _is_plain_bilinear(resize: ir.Node) -> bool:
    crops = attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize"
    scales = constant(operand(resize, 2))
    if crops or attribute(resize, "antialias") or (scales is not None and (scales % 1).any()):
        return False
    return bool(attribute(resize, "mode") == "linear")


def _two_taps(matrix: Array) -> list[tuple[Array, Array]]:
    """The positions and values of the two largest weights in each row."""
    largest = np.argsort(-np.abs(matrix), axis=1, kind="stable")[:, :2].T
    return [(own, matrix[np.arange(len(matrix)), own]) for own in largest]


def activate_before_transposing(model: ir.Model) -> int:
    changes = 0
    for conv in nodes(model.graph, "Conv"):
        chain, end = chain_from(conv.outputs[0])
        if chain and (activation := _activation(end)):
            emit = Emitter(activation[-1])
            value = _copy(emit, activation, {end: conv.outputs[0]})
            replace(activation[-1].outputs[0], _copy(emit, chain, {conv.outputs[0]: value}))
            changes += 1
    return changes


def linears_as_convolutions(model: ir.Model, int8_layers: Container[str] = ()) -> int:
    """An INT8 layer is left alone, since no activation is fused into it either way."""
    changes = 0
    for layer in layers(model.graph):
        if (
            layer.is_conv
            or layer.key in int8_layers
            or not (activation := _activation(layer.output))
        ):
            continue
        chain, end = chain_from(activation[-1].outputs[0])
        if not chain or not _permutes(chain[-1], _TO_NCHW) or not sole_consumer(end, "Conv"):
            continue
        batch, channels, height, width = known_dims(end)
        if channels != len(layer.weight) or any(node.op_type != "Reshape" for node in chain[:-1]):
            continue
        emit = Emitter(chain[-1])
        pixels = reshape(emit, layer.input, [batch, height, width, layer.weight.shape[1]])
        source = emit("Transpose", pixels, perm=list(_TO_NCHW))
        conv = emit.node("Conv", [source, layer.weight[:, :, None, None], layer.bias])
        conv.metadata_props[KEY] = layer.key
        replace(end, _copy(emit, activation, {layer.output: conv.outputs[0]}))
        changes += 1
    return changes


def _permutes(node: ir.Node, order: tuple[int, ...]) -> bool:
    return node.op_type == "Transpose" and tuple(attribute(node, "perm", ())) == order


def _activation(value: ir.Value) -> list[ir.Node]:
    """The nodes of the activation that is the only consumer of `value`, if there is one."""
    if gate := silu_of(value):
        return [*(node for node in value.consumers() if node is not gate), gate]
    node = sole_consumer(value, *ACTIVATIONS)
    return [node] if node and node.inputs[0] is value else []


def _copy(emit: Emitter, sequence: list[ir.Node], inputs: dict[ir.Value, ir.Value]) -> ir.Value:
    """Emits the nodes again with these inputs replaced, and returns the last one's output."""
    for node in sequence:
        values = [value and inputs.get(value, value) for value in node.inputs]
        inputs[node.outputs[0]] = emit(node.op_type, *values, **attributes(node))
    return inputs[sequence[-1].outputs[0]]
