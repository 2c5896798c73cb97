"""Folds a constant Mul or Add into the layers that consume a tensor."""

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import SHUFFLES, along, carry, compact, spread
from hvexport.graph.edit import attribute, constant, operands
from hvexport.graph.layers import Layer, set_constant
from hvexport.graph.shapes import dims, known_dims
from hvexport.rewrites.affines.change import Change, Edits


def absorb_downstream(value: ir.Value, change: Change) -> Edits | None:
    """Edits after which every reader of `value` acts as if `change` had been applied to it."""
    if value.is_graph_output():
        return None
    edits: Edits = []
    for node, index in value.uses():
        found = _through(node, index, change)
        if found is None:
            return None
        edits += found
    return edits


def fold_into_input(layer: Layer, change: Change) -> None:
    """Folds `change`, which has one value per input channel, into the parameters of `layer`."""
    weight = layer.weight * layer.per_weight(change.pattern.astype(np.float32))
    if change.scales:
        layer.update(weight=weight)
    else:
        shift = weight.reshape(len(weight), -1).sum(axis=1, dtype=np.float64)
        layer.update(bias=layer.bias + shift)


def _through(node: ir.Node, index: int, change: Change) -> Edits | None:
    if node.domain or any(dims(value) is None for value in (*operands(node), *node.outputs)):
        return None
    if (layer := Layer.at(node)) is not None:
        return _layer(layer, change)
    if node.op_type == "QuantizeLinear":
        return _quantizer(node, change)
    if node.op_type == "Concat":
        parts = [
            spread(change.pattern if i == index else np.full(1, change.neutral, np.float32), value)
            for i, value in enumerate(operands(node))
        ]
        change = change.by(compact(np.concatenate(parts, attribute(node, "axis"))))
    elif node.op_type == "Mul":  # a gate
        same_rank = len(known_dims(node.outputs[0])) == change.pattern.ndim
        if not change.scales or not same_rank or constant(node.inputs[1]) is not None:
            return None
    elif index == 0 and node.op_type in SHUFFLES:
        change = change.by(carry(change.pattern, node))
    elif index > 0 or not change.commutes_with(node):
        return None
    edits: Edits = []
    for output in node.outputs:
        if (found := absorb_downstream(output, change)) is None:
            return None
        edits += found
    return edits


def _quantizer(node: ir.Node, change: Change) -> Edits | None:
    scale = change.pattern
    if constant(node.inputs[1]) is None or not change.scales or scale.size > 1 or scale.item() <= 0:
        return None
    # Read the quantizer's scale only when the edit runs: with x * x, the same change arrives twice.
    return [lambda: set_constant(node, 1, np.asarray(constant(node.inputs[1])) / scale.item())]


def _layer(layer: Layer, change: Change) -> Edits | None:
    axis = layer.channel_axis
    coefficients = along(change.pattern, axis, known_dims(layer.input)[axis])
    if coefficients is None or (layer.is_padded and not change.scales):
        return None
    return [lambda: fold_into_input(layer, change.by(coefficients))]
