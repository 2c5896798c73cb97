"""Traces data, and per-element values such as channel scales, through data-movement ops.

A *pattern* is an array that gives each element of a tensor a value, such as the scale of its
channel. It broadcasts to the tensor's shape at batch size 1.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import (
    Emitter,
    attribute,
    attributes,
    constant,
    operand,
    operands,
    producer,
    sole_consumer,
)
from hvexport.graph.shapes import dims, known_dims, one_sample, reshape, shaped
from hvexport.runtime.tensor_spec import Array

SHUFFLES = ("Reshape", "Transpose")


def is_data_movement(node: ir.Node) -> bool:
    """Whether `node` is a data-movement op of known shapes, which `moved` can evaluate."""
    if node.domain or any(dims(value) is None for value in [*operands(node), *node.outputs]):
        return False
    if node.op_type in ("Slice", "Gather"):
        return all(constant(value) is not None for value in operands(node)[1:])
    return node.op_type in (*SHUFFLES, "Split", "Concat")


def evaluate_movement(node: ir.Node, arrays: Sequence[Array]) -> list[Array]:
    """Evaluates `node` in NumPy on `arrays`, which replace its data inputs at any batch size."""
    array, axis = arrays[0], attribute(node, "axis", 0)
    match node.op_type:
        case "Reshape":
            sizes = known_dims(node.outputs[0])
            return [array.reshape([n if n == m else -1 for n, m in _with_one_sample(sizes)])]
        case "Transpose":
            return [array.transpose(attribute(node, "perm"))]
        case "Concat":
            return [np.concatenate(arrays, axis)]
        case "Gather":
            return [array.take(np.asarray(constant(node.inputs[1])), axis)]
        case "Split":
            ends = np.cumsum([one_sample(known_dims(value))[axis] for value in node.outputs])
            return np.split(array, ends[:-1], axis)
    index = [slice(None)] * array.ndim
    for axis, part in _slices(node).items():
        index[axis] = part
    return [array[tuple(index)]]


def touched_axes(node: ir.Node) -> set[int]:
    """The axes along which a Slice, Split, Gather or Concat works."""
    rank = len(known_dims(node.inputs[0]))
    listed = _slices(node) if node.op_type == "Slice" else [attribute(node, "axis", 0)]
    return {axis % rank for axis in listed}


def compact(pattern: Array) -> Array:
    """`pattern` with size 1 along every axis on which it does not vary."""
    for cheap in (True, False):
        for axis in range(pattern.ndim):
            first = pattern[(slice(None),) * axis + (slice(1),)]
            if pattern.strides[axis] == 0 or (not cheap and (pattern == first).all()):
                pattern = first
    return pattern


def pattern_for(value: ir.Value, array: Array, axis: int = -1) -> Array:
    """Reshapes `array` into a pattern for `value`, with its last axis aligned to `axis`.

    The default aligns it as ONNX broadcasting does.
    """
    shape = (*array.shape, *[1] * (-1 - axis))
    return array.reshape((1,) * (len(known_dims(value)) - len(shape)) + shape)


def spread(pattern: Array, value: ir.Value) -> Array:
    return np.broadcast_to(pattern, one_sample(known_dims(value)))


def carry(pattern: Array, node: ir.Node) -> Array:
    """Converts a pattern for the input of a Reshape or Transpose into one for its output."""
    return compact(evaluate_movement(node, [spread(pattern, operands(node)[0])])[0])


def carry_back(pattern: Array, node: ir.Node) -> Array:
    """Converts a pattern for the output of a Reshape or Transpose into one for its input."""
    if node.op_type == "Transpose":
        return pattern.transpose(np.argsort(attribute(node, "perm", range(pattern.ndim)[::-1])))
    sizes = one_sample(known_dims(node.inputs[0]))
    return compact(spread(pattern, node.outputs[0]).reshape(sizes))


def along(pattern: Array, axis: int, size: int) -> Array | None:
    """The pattern as a vector of length `size`, or None if it varies along any other axis."""
    if pattern.size != pattern.shape[axis]:
        return None
    return np.broadcast_to(pattern.ravel(), size)


def unshaped(value: ir.Value) -> ir.Value:
    """The source of `value` before any Reshapes."""
    while (node := producer(value, "Reshape")) is not None:
        value = operands(node)[0]
    return value


def readers(value: ir.Value) -> list[ir.Node] | None:
    """The consumers of `value`, looking through Reshapes. None if it is also a model output."""
    if value.is_graph_output():
        return None
    found = []
    for node in value.consumers():
        further = readers(node.outputs[0]) if node.op_type == "Reshape" else [node]
        if further is None:
            return None
        found += further
    return found


def chain_into(value: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """The source and the nodes of the single-consumer Reshape/Transpose chain ending in `value`."""
    chain: list[ir.Node] = []
    while (node := producer(value, *SHUFFLES)) and is_data_movement(node) and sole_consumer(value):
        chain.insert(0, node)
        value = operands(node)[0]
    return value, chain


def chain_from(value: ir.Value) -> tuple[list[ir.Node], ir.Value]:
    """The nodes and the output of the single-consumer Reshape/Transpose chain from `value`."""
    chain = []
    while (node := sole_consumer(value, *SHUFFLES)) and is_data_movement(node):
        chain.append(node)
        value = node.outputs[0]
    return chain, value


def channel_axes(start: ir.Value, chain: Sequence[ir.Node]) -> list[int] | None:
    """The position of the last axis of `start` after each node; None if the chain splits it."""
    width = known_dims(start)[-1]
    pattern, axes = pattern_for(start, np.arange(width)), []
    for node in chain:
        if node.op_type in SHUFFLES:
            pattern = carry(pattern, node)
        elif len(known_dims(node.outputs[0])) != pattern.ndim or any(
            pattern.shape[axis] > 1 for axis in touched_axes(node)
        ):
            return None
        axis = int(np.argmax(pattern.shape))
        if width == 1 or pattern.size != pattern.shape[axis] or pattern.size % width:
            return None
        if (pattern.reshape(-1, width) != np.arange(width)).any():
            return None
        axes.append(axis)
    return axes


def replay(emit: Emitter, start: ir.Value, chain: Sequence[ir.Node], source: ir.Value) -> ir.Value:
    """Applies `chain` to `source`, which has the same rows as `start` but may differ in width."""
    axes = channel_axes(start, chain)
    assert axes is not None
    rows = prod(known_dims(start)[:-1])
    old, new = known_dims(start)[-1], prod(known_dims(source)) // rows
    value = reshape(emit, source, (*known_dims(start)[:-1], new))
    for node, axis in zip(chain, axes, strict=True):
        sizes = list(known_dims(node.outputs[0]))
        sizes[axis] = sizes[axis] // old * new
        if node.op_type == "Reshape":
            value = reshape(emit, value, sizes)
        else:
            result = emit(node.op_type, value, *node.inputs[1:], **attributes(node))
            value = shaped(result, sizes, source)
    return value


def _with_one_sample(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(sizes, one_sample(sizes), strict=True))


def _slices(node: ir.Node) -> dict[int, slice]:
    starts, ends, axes, steps = (constant(operand(node, index)) for index in range(1, 5))
    assert starts is not None and ends is not None
    return {
        index if axes is None else int(axes[index]): slice(
            int(starts[index]), int(ends[index]), 1 if steps is None else int(steps[index])
        )
        for index in range(len(starts))
    }
