"""Gives attention the shapes that TensorRT fuses into one kernel.

1. Heads are padded with zeros to a common size of at least 16, in multiples of 8. The zeros go into
   the weights of the Linear that makes an operand, and otherwise into a Pad.
2. TensorRT does not fuse a single head at batch 1, so its queries are split into groups that each
   read a copy of the keys and values.

Attention is left alone if its shapes are unknown, or if its heads are too large to be fused.
"""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.attention import Attention, find_attentions
from hvexport.graph.edit import (
    Emitter,
    attribute,
    constant,
    operands,
    prune,
    replace,
)
from hvexport.graph.shapes import dims, known_dims, reshape, shaped
from hvexport.quantize.plan import Integers
from hvexport.targets.tensorrt.projections import Projection

_SMALLEST_HEAD, _LARGEST_HEAD, _HEAD_MULTIPLE = 16, 256, 8
_HEAD_AXES = (-1, -2, -1)  # of the queries, the transposed keys and the values
_QUERY_GROUPS = range(2, 8)


def find_projections(graph: ir.Graph) -> list[Projection]:
    found = (
        Projection.of(value, axis)
        for attention in find_attentions(graph)
        if attention.has_known_shapes
        for value, axis in zip(attention.operands, _HEAD_AXES, strict=True)
    )
    return [projection for projection in found if projection]


def pad_heads(model: ir.Model, integers: dict[str, Integers]) -> int:
    """Also pads the entry in `integers` of each layer that it pads."""
    found = find_attentions(model.graph)
    return sum(_pad(attention, integers) for attention in found if attention.has_known_shapes)


def _pad(attention: Attention, integers: dict[str, Integers]) -> bool:
    key_size, value_size = (known_dims(attention.operands[index])[-1] for index in (0, 2))
    size = -(-max(key_size, value_size, _SMALLEST_HEAD) // _HEAD_MULTIPLE) * _HEAD_MULTIPLE
    if size > _LARGEST_HEAD or key_size == value_size == size:
        return False
    scores, mix = attention.scores, attention.mix
    for (node, index), axis in zip(((scores, 0), (scores, 1), (mix, 1)), _HEAD_AXES, strict=True):
        emit, old = Emitter(node), operands(node)[index]
        if known_dims(old)[axis] < size:
            own = Projection.of(old, axis)
            new = own.padded(emit, size, integers) if own else _pad_op(emit, old, axis, size)
            node.replace_input_with(index, new)
            prune(old.producer())
    if value_size < size:
        emit, sizes = Emitter(mix), known_dims(mix.outputs[0])
        wide = shaped(emit("MatMul", *mix.inputs), [*sizes[:-1], size], mix.outputs[0])
        replace(mix.outputs[0], emit("Slice", wide, [0], [value_size], [-1]))
    return True


def _pad_op(emit: Emitter, value: ir.Value, axis: int, size: int) -> ir.Value:
    sizes = list(known_dims(value))
    pads = [0] * 2 * len(sizes)
    pads[axis], sizes[axis] = size - sizes[axis], size
    return shaped(emit("Pad", value, pads), sizes, value)


def group_single_heads(model: ir.Model) -> int:
    found = find_attentions(model.graph)
    return sum(_group(attention) for attention in found if attention.has_known_shapes)


def _group(attention: Attention) -> bool:
    """Where the queries do not divide into groups, all are computed twice."""
    output = attention.mix.outputs[0]
    *batch, rows, width = known_dims(output)
    queries, keys, values = attention.operands
    depth, columns = known_dims(keys)[-2:]
    if prod(batch) > 1 or max(depth, width) > _LARGEST_HEAD or not _acts_on_rows(attention):
        return False
    groups = next((count for count in _QUERY_GROUPS if rows % count == 0), 1)
    emit, copies = Emitter(attention.mix), max(groups, 2)

    def repeated(value: ir.Value, *matrix: int) -> ir.Value:
        return emit("Expand", reshape(emit, value, [1, 1, *matrix]), [1, copies, *matrix])

    if groups > 1:
        queries = reshape(emit, queries, [1, groups, rows // groups, depth])
    else:
        queries = repeated(queries, rows, depth)
    value = emit("MatMul", queries, repeated(keys, depth, columns))
    for node in attention.between:
        if node.op_type == "Softmax":
            value = emit("Softmax", value, axis=-1)
        elif node.op_type != "Reshape":
            array = np.asarray(constant(node.inputs[1]))
            if array.size > 1:
                array = np.broadcast_to(array, known_dims(node.outputs[0]))
                array = array.reshape(1, groups, -1, columns)
            value = emit(node.op_type, value, array if array.size > 1 else array.reshape(()))
    value = emit("MatMul", value, repeated(values, columns, width))
    if groups == 1:
        value = emit("Slice", value, [0], [1], [1])
    replace(output, emit("Reshape", value, list(known_dims(output))))
    return True


def _acts_on_rows(attention: Attention) -> bool:
    """Whether the scores keep their matrix shape, and meet only constants and a row softmax."""
    matrix = known_dims(attention.scores.outputs[0])[-2:]
    for node in attention.between:
        sizes = dims(node.outputs[0]) or ()
        if sizes[-2:] != matrix:
            return False
        if node.op_type == "Softmax":
            if attribute(node, "axis", -1) not in (-1, len(sizes) - 1):
                return False
        elif node.op_type in ("Cast", "Where") or constant(node.inputs[1]) is None:
            return False
    return True
