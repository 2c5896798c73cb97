"""Hoists row permutations to where rows are narrowest, and skips computing rows that are unused.

1. The same row permutation after each of several Linears becomes one permutation before them all,
   as when queries, keys and values are each partitioned into windows.
2. A row selection, such as taking the class token or cropping padding, moves before the Linears,
   norms and elementwise operators whose other rows are unused.

A data-movement op that splits a row, as splitting heads does, is left alone.
"""

from collections import defaultdict
from collections.abc import Hashable
from math import prod
from typing import NamedTuple

import onnx_ir as ir

from hvexport.graph.data_movement import channel_axes, is_data_movement, readers, replay, unshaped
from hvexport.graph.edit import Emitter, attribute, attributes, constant, operands, replace
from hvexport.graph.layers import Layer, layers
from hvexport.graph.ops import ACTIVATIONS
from hvexport.graph.shapes import dims, known_dims, reshape


class RowMovement(NamedTuple):
    """The consumers of `start`, when they all permute or select its rows in the same way."""

    start: ir.Value
    chain: list[ir.Node]  # from `start` to the first consumer
    ends: list[ir.Value]
    signature: Hashable

    @property
    def rows(self) -> int:
        return prod(known_dims(self.ends[0])) // known_dims(self.start)[-1]

    def apply(self, emit: Emitter, source: ir.Value) -> ir.Value:
        result = replay(emit, self.start, self.chain, source)
        ones = [1] * (len(known_dims(self.start)) - 2)
        return reshape(emit, result, [*ones, self.rows, prod(known_dims(result)) // self.rows])

    def replace_ends(self, emit: Emitter, result: ir.Value) -> None:
        for end, new in [(end, reshape(emit, result, known_dims(end))) for end in self.ends]:
            replace(end, new)


def hoist_rows(model: ir.Model) -> int:
    selections = sum(_hoist_selection(node) for node in list(model.graph)[::-1] if node.graph)
    siblings: dict[Hashable, list[tuple[Layer, RowMovement]]] = defaultdict(list)
    for layer in layers(model.graph):
        if not layer.is_conv and (movement := _row_movement(layer.output, "Transpose")):
            siblings[unshaped(layer.input), movement.signature].append((layer, movement))
    return selections + sum(map(_hoist_permutation, siblings.values()))


def _row_movement(start: ir.Value, *op_types: str) -> RowMovement | None:
    found = readers(start)
    if not found or not dims(start):
        return None
    chains = []
    for node in found:
        if node.op_type not in op_types or not is_data_movement(node):
            return None
        chain = [node]
        while (value := operands(chain[0])[0]) is not start:
            chain.insert(0, value.producer() or node)
        if (axes := channel_axes(start, chain)) is None or axes[-1] != len(
            dims(node.outputs[0]) or ()
        ) - 1:
            return None
        chains.append(chain)
    signatures = {_signature(chain[-1], known_dims(start)[-1]) for chain in chains}
    if len(signatures) > 1:
        return None
    return RowMovement(start, chains[0], [node.outputs[0] for node in found], signatures.pop())


def _signature(node: ir.Node, width: int) -> Hashable:
    *outer, inner = known_dims(node.inputs[0])
    arguments = [str(attributes(node)), *(constant(v).tobytes() for v in node.inputs[1:] if v)]  # type: ignore[union-attr]
    return (node.op_type, *outer, inner / width, *arguments)


def _hoist_permutation(group: list[tuple[Layer, RowMovement]]) -> bool:
    first, movement = group[0]
    if sum(len(layer.weight) for layer, _ in group) < first.weight.shape[1]:
        return False
    if any(layer.node.graph is None for layer, _ in group):
        return False
    source = movement.apply(Emitter(first.node), first.input)
    for layer, own in group:
        emit = Emitter(layer.node)
        own.replace_ends(emit, layer.copy(emit, source, layer.weight, layer.bias))
    return True


def _hoist_selection(node: ir.Node) -> bool:
    output = node.outputs[0]
    layer = Layer.making(output)
    if not (layer and not layer.is_conv) and not _is_rowwise(node):
        return False
    movement = _row_movement(output, "Slice", "Gather")
    if movement is None or movement.rows >= prod(known_dims(output)[:-1]):
        return False
    emit = Emitter(node)
    if layer:
        movement.replace_ends(
            emit, layer.copy(emit, movement.apply(emit, layer.input), layer.weight, layer.bias)
        )
        return True
    inputs = [movement.apply(emit, v) if dims(v) == dims(output) else v for v in node.inputs if v]
    attrs = attributes(node) | ({"axis": -1} if "axis" in node.attributes else {})
    movement.replace_ends(emit, emit(node.op_type, *inputs, **attrs))
    return True


def _is_rowwise(node: ir.Node) -> bool:
    sizes = dims(node.outputs[0])
    if node.domain or not sizes or len(sizes) < 2 or len(node.outputs) > 1:
        return False
    if node.op_type == "LayerNormalization":
        return attribute(node, "axis", -1) in (-1, len(sizes) - 1)
    shapes = [dims(value) for value in node.inputs]
    return node.op_type in {*ACTIVATIONS, "Add", "Mul"} and all(
        shape is not None and (shape == sizes or len(shape) <= 1) for shape in shapes
    )
