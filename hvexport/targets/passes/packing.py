"""Packs several short rows into one, for kernels whose cost is per row and not per element.

    (rows, K) @ (K, 1)    ->    (rows / p, p K) @ a block-diagonal (p K, p)

A tensor with few rows, or with rows that are already long, is left alone.
"""

from collections.abc import Collection
from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, attributes, constant, replace, sole_consumer
from hvexport.graph.layers import layers
from hvexport.graph.ops import ACTIVATIONS
from hvexport.graph.shapes import Dims, dims, known_dims, one_sample, reshape

_MIN_LAYER_ROWS, _LONGEST_DOT, _LANES = 128, 32, 16


def pack_dot_products(model: ir.Model, quantized: Collection[str]) -> int:
    changes = 0
    for layer in layers(model.graph):
        sizes, (outputs, width, *_) = dims(layer.input), layer.weight.shape
        if layer.is_conv or layer.key in quantized or outputs > 1 or width > _LONGEST_DOT:
            continue
        if not sizes or (count := rows_per_pack(sizes, _MIN_LAYER_ROWS, _LANES)) == 1:
            continue
        emit, output = Emitter(layer.node), layer.output
        source = reshape(emit, layer.input, [prod(sizes) // (count * width), count * width])
        result = layer.copy(
            emit, source, np.kron(np.eye(count), layer.weight), layer.bias.repeat(count)
        )
        while after := sole_consumer(output, "Add", "Mul", *ACTIVATIONS):
            factors = [constant(value) for value in after.inputs[1:]]
            if any(factor is None or factor.ndim for factor in factors):
                break
            result = emit(after.op_type, result, *factors, **attributes(after))
            output = after.outputs[0]
        replace(output, reshape(emit, result, known_dims(output)))
        changes += 1
    return changes


def rows_per_pack(sizes: Dims, min_rows: int, max_count: int) -> int:
    """The largest count up to `max_count` that divides the rows; 1 if there are too few rows."""
    rows = prod(one_sample(sizes[:-1]))
    return max(n for n in range(1, max_count + 1) if rows % n == 0) if rows >= min_rows else 1
