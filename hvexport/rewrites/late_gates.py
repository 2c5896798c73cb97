"""Applies a channel gate on attention's values to attention's result instead.

    weights @ (values * gate)    ->    (weights @ values) * gate

Queries, keys and values then go through the same data-movement ops, which no longer depend on the
gate. A gate that differs from token to token is left alone.
"""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import carry, chain_into, pattern_for
from hvexport.graph.edit import Emitter, constant, nodes, operands, producer, replace, sole_consumer
from hvexport.graph.layers import is_activation_product
from hvexport.graph.shapes import dims, known_dims, one_sample, reshape


def delay_gates(model: ir.Model) -> int:
    return sum(_delay(node) for node in nodes(model.graph, "MatMul") if is_activation_product(node))


def _delay(product: ir.Node) -> bool:
    weights, values = operands(product)
    gated, chain = chain_into(values)
    mul = producer(gated, "Mul")
    if mul is None or not sole_consumer(gated) or any(dims(v) is None for v in mul.inputs):
        return False
    gate, source = sorted(operands(mul), key=lambda value: prod(known_dims(value)))
    if constant(gate) is not None or any(node.op_type != "Reshape" for node in chain):
        return False
    if dims(source) != dims(gated) or dims(product.outputs[0]) != dims(values):
        return False
    sizes = one_sample(known_dims(gate))
    pattern = pattern_for(gated, np.arange(prod(sizes)).reshape(sizes))
    for node in chain:
        pattern = carry(pattern, node)
    if pattern.shape[-2] > 1 or known_dims(values)[-2] != one_sample(known_dims(values))[-2]:
        return False
    emit = Emitter(product)
    mixed = emit("MatMul", weights, reshape(emit, source, known_dims(values)))
    result = emit("Mul", reshape(emit, mixed, known_dims(gated)), gate)
    replace(product.outputs[0], reshape(emit, result, known_dims(values)))
    return True
