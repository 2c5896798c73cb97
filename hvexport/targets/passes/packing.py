"""Short rows are laid side by side, for kernels whose cost is by the row and not by the element.

1. (rows, K) @ (K, 1)       (rows / p, p K) @ a block-diagonal (p K, p)
2. (rows, C) * (C,)         (rows / p, p C) * the same figures, p times over; likewise Add

Few rows, or rows that are long already, are left alone.
"""

from collections.abc import Collection
from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import (
    Emitter,
    attributes,
    constant,
    nodes,
    operands,
    replace,
    sole_consumer,
)
from hvexport.graph.layers import layers
from hvexport.graph.ops import ACTIVATIONS
from hvexport.graph.shapes import Dims, dims, known_dims, one_sample, reshape

_FEWEST_ROWS_OF_LAYER, _LONGEST_DOT, _LANES = 128, 32, 16
_FEWEST_ROWS, _LONGEST_SHORT_ROW, _PACKED_ROW = 512, 96, 2048


def pack_dot_products(model: ir.Model, quantized: Collection[str]) -> int:
    changes = 0
    for layer in layers(model.graph):
        sizes, (outputs, width, *_) = dims(layer.input), layer.weight.shape
        if layer.is_conv or layer.key in quantized or outputs > 1 or width > _LONGEST_DOT:
            continue
        if not sizes or (count := _side_by_side(sizes, _FEWEST_ROWS_OF_LAYER, _LANES)) == 1:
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


def pack_broadcasts(model: ir.Model) -> int:
    changes = 0
    for node in nodes(model.graph, "Mul", "Add"):
        (source, factors), sizes = operands(node), dims(node.outputs[0])
        if not sizes or dims(source) != sizes or not 1 < (width := sizes[-1]) <= _LONGEST_SHORT_ROW:
            continue
        if (own := dims(factors)) is None or own[-1:] != (width,) or prod(own) != width:
            continue
        if (count := _side_by_side(sizes, _FEWEST_ROWS, _PACKED_ROW // width)) == 1:
            continue
        emit = Emitter(node)
        if (array := constant(factors)) is None:
            repeated = emit("Tile", reshape(emit, factors, [width]), [count])
        else:
            repeated = emit.const(np.tile(array.ravel(), count))
        packed = reshape(emit, source, [prod(sizes) // (count * width), count * width])
        replace(node.outputs[0], reshape(emit, emit(node.op_type, packed, repeated), sizes))
        changes += 1
    return changes


def _side_by_side(sizes: Dims, fewest_rows: int, most: int) -> int:
    rows = prod(one_sample(sizes[:-1]))
    return max(n for n in range(1, most + 1) if rows % n == 0) if rows >= fewest_rows else 1
