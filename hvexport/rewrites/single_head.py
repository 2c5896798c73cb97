"""Attention with one head needs neither a key nor a value projection.

    softmax((x Wq + bq) (y Wk + bk)^T) (y Wv + bv) Wo
    softmax(((x Wq + bq) Wk^T) y^T) y (Wv Wo) + bv Wo

The key bias adds the same amount to a whole row of scores, which softmax ignores. The value bias
passes through because the attention weights sum to one. Multi-head attention is left alone: each
head would need all of `y`, which costs more than it saves.
"""

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import chain_from, chain_into, replay
from hvexport.graph.edit import (
    Emitter,
    nodes,
    operands,
    replace,
    sole_consumer,
)
from hvexport.graph.layers import Layer, averages_rows, is_activation_product
from hvexport.graph.shapes import dims
from hvexport.rewrites.key_bias import ends_in_softmax
from hvexport.rewrites.merge_linears import composed, ends_whole

Projection = tuple[Layer, list[ir.Node]]


def absorb_single_heads(model: ir.Model) -> int:
    products = [n for n in nodes(model.graph, "MatMul") if is_activation_product(n)]
    known = [node for node in products if all(dims(v) for v in (*node.inputs, *node.outputs))]
    return sum(_keys(node) or _values(node) for node in known)


def _projection(value: ir.Value, axis: int) -> Projection | None:
    """The Linear whose output channels are exactly `axis` of `value`, and the ops in between."""
    start, chain = chain_into(value)
    layer = Layer.making(start)
    if layer is None or layer.is_conv or not sole_consumer(start):
        return None
    return (layer, chain) if ends_whole(start, chain, axis) else None


def _widens(layer: Layer) -> bool:
    return bool(layer.weight.shape[0] >= layer.weight.shape[1] > 1)


def _keys(product: ir.Node) -> bool:
    left, right = operands(product)
    queries, keys = _projection(left, -1), _projection(right, -2)
    if not queries or not keys or not _widens(keys[0]) or not ends_in_softmax(product.outputs[0]):
        return False
    (query, query_chain), (key, key_chain), emit = queries, keys, Emitter(product)
    onto = key.weight.T.astype(np.float64)
    name = f"{query.key}+{key.key}"
    merged = query.copy(emit, query.input, onto @ query.weight, onto @ query.bias, name)
    scores = emit(
        "MatMul",
        replay(emit, query.output, query_chain, merged),
        replay(emit, key.output, key_chain, key.input),
    )
    replace(product.outputs[0], scores)
    return True


def _values(product: ir.Node) -> bool:
    values, mixed = _projection(operands(product)[1], -1), product.outputs[0]
    if not values or not _widens(values[0]) or not averages_rows(product):
        return False
    output_chain, end = chain_from(mixed)
    after = Layer.at(sole_consumer(end, "MatMul"))
    if after is None or not ends_whole(mixed, output_chain, -1):
        return False
    (value, value_chain), emit = values, Emitter(after.node)
    source = replay(emit, value.output, value_chain, value.input)
    source = replay(emit, mixed, output_chain, emit("MatMul", product.inputs[0], source))
    replace(after.output, after.copy(emit, source, *composed(value, after)))
    return True
