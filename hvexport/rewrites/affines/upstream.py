"""Folds a constant Mul or Add into the operators that produce a tensor."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import SHUFFLES, along, carry_back, compact, pattern_for
from hvexport.graph.edit import Emitter, attribute, constant, operand, operands
from hvexport.graph.layers import Layer, averages_rows, is_activation_product, set_constant
from hvexport.graph.shapes import dims, known_dims, one_sample
from hvexport.rewrites.affines.change import Change, Edits
from hvexport.runtime.tensor_spec import Array


def absorb_upstream(
    value: ir.Value, change: Change, readers: Collection[ir.Node], layers_only: bool = False
) -> Edits | None:
    """Edits that apply `change` to `value`. None unless `readers` are its only consumers."""
    node = value.producer()
    if node is None or node.domain or value.is_graph_output() or len(node.outputs) > 1:
        return None
    if len(value.uses()) != len(readers) or any(dims(v) is None for v in operands(node)):
        return None
    if change.is_identity:
        return []
    if (layer := Layer.making(value)) is not None:
        return _layer(layer, change)

    def further(index: int, change: Change) -> Edits | None:
        source = operands(node)[index]
        fits = len(known_dims(source)) == change.pattern.ndim and all(
            size in (1, own)
            for size, own in zip(change.pattern.shape, one_sample(known_dims(source)), strict=True)
        )
        return absorb_upstream(source, change, [node], layers_only) if fits else None

    def first_of(*indices: int) -> Edits | None:
        return next((e for i in indices if (e := further(i, change)) is not None), None)

    if node.op_type in SHUFFLES:
        return further(0, change.by(carry_back(change.pattern, node)))
    if node.op_type == "Concat":
        return _joined([further(i, part) for i, part in enumerate(_parts(node, change))])
    if is_activation_product(node):
        if change.scales:
            return first_of(*(i for i in (0, 1) if change.is_uniform_along([-1 - i])))
        return first_of(1) if averages_rows(node) and change.is_uniform_along([-2]) else None
    if node.op_type in ("Mul", "Add") and constant(node.inputs[1]) is not None:
        if node.op_type == "Add" and change.scales:
            return _joined([first_of(0), _constant(node, change)])
        alike = (node.op_type == "Mul") == change.scales
        return _constant(node, change) if alike and not layers_only else None
    if node.op_type in ("Mul", "Div"):  # a gate
        if not change.scales:
            return None
        edits = first_of(0, 1) if node.op_type == "Mul" else first_of(0)
        return edits if edits is not None or layers_only else _small_gate(node, change)
    if node.op_type == "LayerNormalization":
        return None if layers_only else _norm(node, change)
    if node.op_type in ("Relu", "LeakyRelu"):
        return first_of(0) if change.scales and (change.pattern > 0).all() else None
    return first_of(0) if change.commutes_with(node) else None


def _joined(parts: list[Edits | None]) -> Edits | None:
    return None if None in parts else [edit for part in parts for edit in part or []]


def _parts(concat: ir.Node, change: Change) -> list[Change]:
    axis = attribute(concat, "axis")
    if change.is_uniform_along([axis]):
        return [change] * len(concat.inputs)
    ends = np.cumsum([one_sample(known_dims(value))[axis] for value in concat.inputs])
    return [change.by(compact(part)) for part in np.split(change.pattern, ends[:-1], axis)]


def _applied(change: Change, array: Array, pattern: Array) -> Array:
    return array * pattern if change.scales else array + pattern


def _layer(layer: Layer, change: Change) -> Edits | None:
    coefficients = along(change.pattern, layer.channel_axis, len(layer.weight))
    if coefficients is None:
        return None

    def edit() -> None:
        weight = layer.weight * layer.per_output(coefficients) if change.scales else None
        layer.update(weight, _applied(change, layer.bias, coefficients))

    return [edit]


def _constant(node: ir.Node, change: Change) -> Edits | None:
    """Merges into the constant of a Mul or Add, unless that would have to span the batch."""
    output, array = node.outputs[0], constant(node.inputs[1])
    assert array is not None
    sizes = zip(change.pattern.shape, known_dims(output), strict=True)
    if any(size not in (1, own) for size, own in sizes):
        return None
    merged = _applied(change, pattern_for(output, array), change.pattern)
    while merged.shape[:1] == (1,):
        merged = merged[0]
    return [lambda: set_constant(node, 1, merged)]


def _small_gate(node: ir.Node, change: Change) -> Edits | None:
    """Scales the gate instead, which is nearly free when it has one value per channel or row."""
    pattern, output_dims = change.pattern, known_dims(node.outputs[0])

    def can_absorb(index: int) -> bool:
        gate_dims = known_dims(node.inputs[index])
        if len(gate_dims) != pattern.ndim or gate_dims == output_dims:
            return False
        return all(
            size in (1, gate_size) for size, gate_size in zip(pattern.shape, gate_dims, strict=True)
        )

    index = next(filter(can_absorb, (0, 1)), None)
    if index is None or not pattern.all():
        return None
    coefficients = 1 / pattern if (node.op_type, index) == ("Div", 1) else pattern

    def edit() -> None:
        node.replace_input_with(index, Emitter(node)("Mul", node.inputs[index], coefficients))

    return [edit]


def _norm(node: ir.Node, change: Change) -> Edits | None:
    scale, bias = constant(node.inputs[1]), constant(operand(node, 2))
    if scale is None or (operand(node, 2) and bias is None) or scale.ndim > 1:
        return None
    coefficients = along(change.pattern, -1, known_dims(node.inputs[0])[-1])
    if coefficients is None or coefficients.shape != scale.shape:
        return None

    def edit() -> None:
        if change.scales:
            set_constant(node, 1, scale * coefficients)
        if bias is not None or not change.scales:
            node.resize_inputs(3)
            set_constant(
                node, 2, coefficients if bias is None else _applied(change, bias, coefficients)
            )

    return [edit]
