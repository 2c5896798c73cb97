"""Drops attention's key bias, which adds a constant to each row of scores that softmax ignores.

    softmax(q (k + b)^T)    ->    softmax(q k^T)

The bias stays if the scores have any other consumer, or if it differs from key to key.
"""

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import carry, chain_into, pattern_for
from hvexport.graph.edit import attribute, constant, nodes, operands, replace, sole_consumer
from hvexport.graph.layers import Layer, is_activation_product
from hvexport.graph.shapes import dims


def drop_key_biases(model: ir.Model) -> int:
    return sum(_drop(node) for node in nodes(model.graph, "MatMul") if is_activation_product(node))


def ends_in_softmax(scores: ir.Value) -> bool:
    """Whether `scores` reaches a row-wise softmax through only Reshapes and constant Adds."""
    keys = (dims(scores) or ())[-1:]
    while node := sole_consumer(scores, "Reshape", "Add", "Softmax"):
        sizes = dims(node.outputs[0])
        if not sizes or sizes[-1:] != keys:
            return False
        if node.op_type == "Softmax":
            return attribute(node, "axis", -1) in (-1, len(sizes) - 1)
        if node.op_type == "Add" and constant(node.inputs[1]) is None:
            return False
        scores = node.outputs[0]
    return False


def _drop(product: ir.Node) -> bool:
    keys, chain = chain_into(operands(product)[1])
    layer = Layer.making(keys)
    if layer is None or keys is layer.node.outputs[0] or not sole_consumer(keys) or not dims(keys):
        return False
    channels = pattern_for(keys, np.arange(len(layer.weight)))
    for node in chain:
        channels = carry(channels, node)
    if channels.shape[-1] > 1 or not ends_in_softmax(product.outputs[0]):
        return False
    replace(keys, layer.node.outputs[0])
    return True
