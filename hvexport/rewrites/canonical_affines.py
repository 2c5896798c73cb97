"""Canonicalizes constant affine ops to Mul(x, c) and Add(x, c), for `fold_affines` to fold.

1. BatchNormalization            ->  Mul, Add
2. x / c, x - c, c * x, c + x    ->  Mul or Add with the constant second
3. LayerNorm's scale and bias    ->  LayerNorm with neither, Mul, Add
"""

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, constant, nodes, operands, replace
from hvexport.graph.shapes import dims
from hvexport.runtime.tensor_spec import Array


def canonicalize_affines(model: ir.Model) -> int:
    graph = model.graph
    return (
        sum(map(_batch_norm, nodes(graph, "BatchNormalization")))
        + sum(map(_arithmetic, nodes(graph, "Add", "Sub", "Mul", "Div")))
        + sum(map(_layer_norm, nodes(graph, "LayerNormalization")))
    )


def _parameters(node: ir.Node) -> list[Array] | None:
    arrays = [constant(value) for value in operands(node)[1:]]
    known = [array for array in arrays if array is not None and array.dtype == np.float32]
    usable = len(known) == len(arrays) and len(node.outputs) == 1 and dims(node.inputs[0])
    return known if usable else None


def _batch_norm(node: ir.Node) -> bool:
    if (arrays := _parameters(node)) is None:
        return False
    shape = (-1, *[1] * (len(dims(node.inputs[0]) or ()) - 2))
    weight, bias, mean, variance = (array.astype(np.float64).reshape(shape) for array in arrays)
    scale, emit = weight / np.sqrt(variance + attribute(node, "epsilon", 1e-5)), Emitter(node)
    replace(node.outputs[0], emit("Add", emit("Mul", node.inputs[0], scale), bias - mean * scale))
    return True


def _arithmetic(node: ir.Node) -> bool:
    left, right = operands(node)
    if node.op_type in ("Add", "Mul"):
        if constant(left) is not None and constant(right) is None:
            node.replace_input_with(0, right)
            node.replace_input_with(1, left)
        return False
    array = constant(right)
    if array is None or array.dtype != np.float32 or (node.op_type == "Div" and not array.all()):
        return False
    op_type, array = ("Mul", 1 / array) if node.op_type == "Div" else ("Add", -array)
    replace(node.outputs[0], Emitter(node)(op_type, left, array))
    return True


def _layer_norm(node: ir.Node) -> bool:
    arrays = _parameters(node)
    if arrays is None or arrays[0].ndim > 1 or (len(arrays) == 1 and (arrays[0] == 1).all()):
        return False
    emit = Emitter(node)
    result = emit(
        "LayerNormalization",
        node.inputs[0],
        np.ones_like(arrays[0]),
        axis=attribute(node, "axis", -1),
        epsilon=attribute(node, "epsilon", 1e-5),
    )
    for op_type, array in zip(("Mul", "Add"), arrays, strict=False):
        result = emit(op_type, result, array)
    replace(node.outputs[0], result)
    return True
